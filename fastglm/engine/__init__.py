"""Map and combine over chunks, with a store of rows and progress."""

from fastglm.engine.executor import Engine, connect, parse_memory
from fastglm.engine.scan import Run, Scan
from fastglm.engine.store.passes import LocalStore, Store
from fastglm.engine.store.segments import Segment
from fastglm.engine.store.variables import BatchReader, VariableStore

__all__ = [
    "BatchReader",
    "Engine",
    "LocalStore",
    "Run",
    "Scan",
    "Segment",
    "Store",
    "VariableStore",
    "connect",
    "parse_memory",
]
