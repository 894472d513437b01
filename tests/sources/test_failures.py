import base64
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from fastglm.errors import DataError, TransientError
from fastglm.sources import dataset, open_source, resolve_filesystem
from fastglm.sources.storage import LOCAL, Store

REPLACE = "Replace or remove it"


@pytest.mark.parametrize(
    ("text", "kind", "advice"),
    [
        ("AWS Error UNKNOWN (HTTP status 400): ExpiredToken", DataError, "renew"),
        ("AWS Error UNKNOWN (HTTP status 400) during HeadObject", DataError, "expired"),
        ("AWS Error UNKNOWN (HTTP status 301) during HeadObject", DataError, "region"),
        ("AWS Error UNKNOWN (HTTP status 429)", TransientError, "Try again"),
        ("Could not read the footer: HTTP Error 503", TransientError, "Try again"),
        ("key 'a/ExpiredToken': AWS Error NETWORK_CONNECTION", TransientError, "Try"),
    ],
)
def test_the_advice_follows_the_stores_answer(text, kind, advice):
    error = Store("s3://b/t").failure("t", OSError(text), "Parquet")
    assert type(error) is kind
    assert advice in str(error)
    assert REPLACE not in str(error)


def test_a_failed_allocation_does_not_blame_the_file():
    for cause in [pa.ArrowMemoryError("malloc of size 9 failed"), OSError("bad_alloc")]:
        error = LOCAL.failure("t", cause, "Parquet")
        assert isinstance(error, MemoryError)
        assert REPLACE not in str(error)


@pytest.mark.parametrize("name", ["t.dta", "t.parquet", "t"])
def test_a_healthy_file_of_another_format_is_not_called_damaged(tmp_path, read, name):
    (tmp_path / name).write_bytes(b"<stata_dta><header><release>118</release>")
    with pytest.raises(DataError, match="Save it as") as caught:
        read(tmp_path / name, ["x"])
    assert REPLACE not in str(caught.value)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-20], lambda b: b[:4] + b"\xff" * 30 + b[34:]],
    ids=["empty", "cut", "overwritten"],
)
def test_a_damaged_file_is_called_so(lake, read, damage):
    path = lake({"x": range(100)}) / "part-0.parquet"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=REPLACE):
        read(path, ["x"])


@pytest.mark.parametrize("plain_footer", [True, False])
def test_an_encrypted_column_is_an_error(tmp_path, s3, read, plain_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, master):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        "f", column_keys={"c": ["s", "n"]}, plaintext_footer=plain_footer
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    keys = factory.file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    table = pa.table({"x": [1], "s": ["a"], "n": [2]})
    pq.write_table(table, tmp_path / "t.parquet", encryption_properties=keys)
    s3.upload(tmp_path, "")
    for path in [tmp_path, f"{s3.url}/t.parquet"]:
        for column, where in [("s", None), ("n", None), ("x", "n > 1")]:
            with pytest.raises(DataError, match="is encrypted"):
                read(dataset(path, where, s3.options), [column])
        if plain_footer:
            assert read(dataset(path, "x > 0", s3.options), ["x"]).values == {"x": [1]}


class Busy(Exception):
    status = 503


@pytest.mark.parametrize("method", ["info", "_open"])
def test_an_outage_behind_fsspec_is_transient(monkeypatch, read, method):
    url = f"memory://{uuid.uuid4().hex}/t.parquet"
    with fsspec.open(url, "wb") as file:
        pq.write_table(pa.table({"x": [1]}), file)
    assert read(url, ["x"]).values == {"x": [1]}

    def fail(*_, **__):
        if method == "info":  # as fsspec's HTTP client does
            raise FileNotFoundError(url) from Busy()
        raise Busy

    monkeypatch.setattr(MemoryFileSystem, method, fail)
    with pytest.raises(TransientError, match="t.parquet"):
        open_source(url, ["x"], threads=1)


@pytest.mark.parametrize("path", ["a b/t", "t=12%3A30/*.parquet", "k=?/[ab]", "a#b"])
def test_the_path_of_a_google_url_is_literal(path):
    url = f"gs://anonymous@bucket/{path}?scheme=http&endpoint_override=127.0.0.1:9"
    system, inner = resolve_filesystem(url, None)
    assert (system.type_name, inner) == ("gcs", f"bucket/{path}")
