"""Any input as a list of small, picklable chunks that yield Arrow batches."""

from fastglm.sources.chunks import Batch, Chunk, Source
from fastglm.sources.datasets import Dataset, dataset
from fastglm.sources.layout import UnknownColumnError
from fastglm.sources.opening import column_names, open_source
from fastglm.sources.storage import public_name, resolve_filesystem

__all__ = [
    "Batch",
    "Chunk",
    "Dataset",
    "Source",
    "UnknownColumnError",
    "column_names",
    "dataset",
    "open_source",
    "public_name",
    "resolve_filesystem",
]
