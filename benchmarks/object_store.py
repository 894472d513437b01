"""A lake on moto's S3 server on loopback, which counts the bytes that it sends."""

import logging
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.fs
import pyarrow.parquet as pq


@dataclass
class Bucket:
    """Where the lake is, and the length of each answer to a GET request."""

    url: str
    storage_options: dict[str, str]
    sent: list[int] = field(default_factory=list)


@contextmanager
def serve(lake: Path) -> Iterator[Bucket]:
    """Copy the lake to a new bucket, and serve it during the block."""
    from moto.moto_server import werkzeug_app
    from werkzeug.serving import make_server

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = werkzeug_app.DomainDispatcherApplication(werkzeug_app.create_backend_app)

    def counting(environ: dict[str, Any], start_response: Any) -> Iterator[bytes]:
        for content in app(environ, start_response):
            if environ["REQUEST_METHOD"] == "GET":
                bucket.sent.append(len(content))
            yield content

    server = make_server("127.0.0.1", 0, counting, threaded=True)
    name = f"lake-{uuid.uuid4().hex}"
    settings = {
        "access_key": "dummy",
        "secret_key": "dummy-secret",
        "region": "us-east-1",
        "endpoint_override": f"http://127.0.0.1:{server.server_port}",
    }
    bucket = Bucket(f"s3://{name}", settings)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        store = pyarrow.fs.S3FileSystem(**settings, allow_bucket_creation=True)
        store.create_dir(name)
        for path in lake.glob("*.parquet"):
            with store.open_output_stream(f"{name}/{path.name}") as copy:
                copy.write(path.read_bytes())
        bucket.sent.clear()
        yield bucket
    finally:
        server.shutdown()


def stored_bytes(lake: Path, columns: list[str]) -> int:
    """The bytes that these columns take in the lake's files."""
    footers = [pq.read_metadata(path) for path in lake.glob("*.parquet")]
    groups = [f.row_group(at) for f in footers for at in range(f.num_row_groups)]
    chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
    return sum(c.total_compressed_size for c in chunks if c.path_in_schema in columns)
