import logging
import pickle
import threading
import time
import uuid
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastglm.sources import open_source, resolve_filesystem


@pytest.fixture(scope="session")
def read():
    """Read an input as a worker would: through pickled chunks."""

    def read(data, columns, memory=2**26, threads=2, parallel=False, **options):
        source = open_source(data, columns, threads=threads, **options)
        batches = []
        for chunk in source.chunks:
            if chunk.needs is not None:
                chunk = chunk.given(chunk.needs.compute())
            batches += pickle.loads(pickle.dumps(chunk)).batches(memory, parallel)
        for batch in batches:
            assert batch.table.num_rows == batch.kept.num_rows > 0
            assert batch.table.schema.names == list(columns)
            assert batch.table.schema == batches[0].table.schema
            assert batch.kept.schema == source.kept_schema
        return SimpleNamespace(
            source=source,
            batches=batches,
            ids=[i for batch in batches for i in batch.ids().tolist()],
            kept=pa.Table.from_batches([b.kept for b in batches], source.kept_schema),
            values={
                name: [v for b in batches for v in b.table[name].to_pylist()]
                for name in columns
            },
        )

    return read


@pytest.fixture
def lake(tmp_path):
    """Write tables as Parquet files, by name or as part-0, part-1 and so on."""

    def lake(*tables, **options):
        for number, table in enumerate(tables):
            name, table = (
                table if isinstance(table, tuple) else (f"part-{number}", table)
            )
            path = tmp_path / f"{name}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table(table), path, **options)
        return tmp_path

    return lake


@pytest.fixture(scope="session")
def s3_server():
    """moto's S3 server on loopback. It logs requests, and can delay or fail them."""
    moto = pytest.importorskip("moto.moto_server.werkzeug_app")
    from werkzeug.serving import make_server

    app = moto.DomainDispatcherApplication(moto.create_backend_app)
    state = SimpleNamespace(requests=[], delay=0.0, status=None, busiest=0, active=[])

    def serve(environ, start_response):
        state.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        state.active.append(None)
        state.busiest = max(state.busiest, len(state.active))
        time.sleep(state.delay)
        state.active.pop()
        denied = state.denied and state.denied in environ["QUERY_STRING"]
        if status := "403 Forbidden" if denied else state.status:
            start_response(status, [("Content-Length", "0")])
            return [b""]
        return app(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    state.options = {
        "key": "dummy-key-id",
        "secret": "dummy-secret-value",
        "region": "us-east-1",
        "endpoint_url": f"http://127.0.0.1:{server.server_port}",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield state
    server.shutdown()


@pytest.fixture
def s3(s3_server):
    """The server, with a new bucket at `url`, `put` for a table, `upload` for a folder."""
    state = s3_server
    state.delay, state.status, state.denied = 0.0, None, None
    state.url = f"s3://b{uuid.uuid4().hex}"
    options = {**state.options, "allow_bucket_creation": True}
    state.system, state.bucket = resolve_filesystem(state.url, options)
    state.system.create_dir(state.bucket)

    def put(name, table, **options):
        path = f"{state.bucket}/{name}"
        pq.write_table(pa.table(table), path, filesystem=state.system, **options)

    def upload(folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            name = f"{state.bucket}/{prefix}{path.relative_to(folder)}"
            with state.system.open_output_stream(name, compression=None) as stream:
                stream.write(path.read_bytes())

    state.put, state.upload = put, upload
    return state
