import codecs
import gzip
import io
import os

import pytest

from moe_transformer import UserError
from moe_transformer.data import read_lines, read_text


@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_boms_and_line_endings_give_the_clean_lines(bom, newline):
    lines = ["é\u2028x\x0c", "", " last "]
    stream = io.BytesIO(bom + newline.join(lines).encode())
    assert list(read_lines(stream)) == lines
    assert not stream.closed


def test_a_line_is_given_before_the_stream_ends():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as source, os.fdopen(writer, "wb", buffering=0) as sink:
        sink.write(b"first\n")
        assert next(read_lines(source)) == "first"


def test_a_huge_line_streams_as_text_and_is_refused_as_a_line():
    data = b"ok\n" + b"x" * (2**24 + 1)
    assert max(map(len, read_text(io.BytesIO(data)))) <= 2**16
    with pytest.raises(UserError, match="line 2 is over the limit of 16,777,216"):
        list(read_lines(io.BytesIO(data)))


@pytest.mark.parametrize("read", [read_text, read_lines])
@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"0123456789\n" * 7000 + b"caf\xe9", r"line 7001 is not UTF-8 \(byte 0xe9\)"),
        ("a.txt", "hello\n".encode("utf-16"), "line 1 is not UTF-8.*UTF-16"),
        ("a.txt", "hello\n".encode("utf-16-le"), "not UTF-8.*UTF-16"),
        ("a.gz", gzip.compress(b"hello\n")[:-6], "ended before the end.*truncated"),
        ("a.gz", b"hello\n", "Not a gzipped file.*take .gz off"),
        ("a.txt", None, "does not exist"),
    ],
    ids=["latin-1", "utf-16", "utf-16 without a bom", "truncated", "not gzip", "missing"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, read, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read(tmp_path / name))
