"""Map and combine over chunks, with a cache and progress. The only importer of Dask."""

from fastglm.engine.executor import Engine, connect, parse_memory
from fastglm.engine.scan import Scan, Split

__all__ = ["Engine", "Scan", "Split", "connect", "parse_memory"]
