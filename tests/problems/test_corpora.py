"""Real corpora's formats and places give the documents of a plain JSON Lines file."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from moe_transformer import Experiment, UserError, register
from moe_transformer.data import read_text
from moe_transformer.data.readers import formats
from tests.object_store import Handler, serving
from tests.problems.files import examples, write
from tests.problems.foreign.make import DOCUMENTS

FOREIGN = Path(__file__).with_name("foreign")
LINES = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()


def columnar(columns, save=pyarrow.parquet.write_table, **options):
    save(pyarrow.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def zstd(data):
    """In two frames, as a parallel compressor leaves it."""
    return zstandard.compress(data[:100]) + zstandard.compress(data[100:])


PARQUET = columnar({"id": range(40), "Text": DOCUMENTS}, row_group_size=7)
CARD = """---
configs:
- config_name: big
  data_files: [{split: train, path: big/*}]
- config_name: small
  data_files: [{split: train_sft, path: small/a-*}, {split: dev, path: small/b-*}]
---
A card.
"""


def problem(path, settings=None):
    return register.problem["text_file"](Experiment(settings), path)


def documents(path, split="train"):
    groups = (group for group in problem(path).document_groups() if group.split == split)
    return ["".join(pieces) for group in groups for pieces in group.documents()]


@pytest.mark.parametrize(
    "files",
    [
        {"a.parquet": PARQUET, "urls.txt": "not data"},
        {"a.arrow": columnar({"text": DOCUMENTS}, pyarrow.feather.write_feather, chunksize=9)},
        {"a.jsonl.zst": zstd(LINES)},
        {"a.json.zstd": zstd(b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n"))},
        {"README.md": CARD, "small/a-0.parquet": PARQUET, "small/b-0.parquet": PARQUET},
    ],
    ids=lambda files: next(iter(files)),
)
def test_each_format_gives_the_same_documents(tmp_path, files):
    assert documents(write(tmp_path, files)) == DOCUMENTS


def test_a_data_set_that_was_saved_to_disk():
    found = [documents(FOREIGN / "saved_to_disk", split) for split in ("train", "validation")]
    assert found == [DOCUMENTS[:30], DOCUMENTS[30:]]


def test_a_glob_takes_only_what_it_matches(tmp_path):
    write(tmp_path, dict.fromkeys(["[x]/a/1.parquet", "[x]/a/b/2.parquet", "[x]/3.pq"], PARQUET))
    assert documents(tmp_path / "[x]" / "*" / "*.parquet") == DOCUMENTS
    assert documents(tmp_path / "[x]" / "**" / "*.parquet") == 2 * DOCUMENTS
    with pytest.raises(UserError, match="matches no data"):
        documents(tmp_path / "*.parquet")


def test_a_glob_gives_shallow_files_first_follows_links_and_leaves_out_hidden_ones(tmp_path):
    names = ["z.txt", "a/z.txt", "a/b/a.txt", "a-b/a.txt"]
    write(tmp_path / "set", {name: name for name in [*names, ".a/a.txt", "a/.a.txt"]})
    (tmp_path / "set/link").symlink_to(write(tmp_path / "elsewhere", {"a.txt": "linked"}))
    assert documents(tmp_path / "set/**/*.txt") == [*names, "linked"]


def test_only_the_needed_column_is_read(tmp_path):
    data = columnar({"junk": ["x" * 999] * 40, "text": DOCUMENTS}, compression="zstd")
    junk = pyarrow.parquet.ParquetFile(io.BytesIO(data)).metadata.row_group(0).column(0)
    spoiled = data[:4] + bytes(junk.total_compressed_size) + data[4 + junk.total_compressed_size :]
    assert documents(write(tmp_path, {"a.parquet": spoiled})) == DOCUMENTS


def test_pairs_and_classes_come_from_parquet_too(tmp_path):
    pairs = columnar({"translation": [{"de": "Katze", "en": "cat"}]})
    assert examples("parallel_text", write(tmp_path / "a", {"train.parquet": pairs})) == {
        "train": [("cat", "Katze")]
    }
    rows = columnar({"text": ["a", "b"], "label": [1, 0], "id": [7, 8]})
    found = examples("text_classification", write(tmp_path / "b", {"train.parquet": rows}))
    assert found == {"train": [("a", "1"), ("b", "0")]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl.zst": zstd(LINES)[:-9]}, "Truncated.*copy it again"),
        ({"a.jsonl.zst": LINES}, "take .zst off its name"),
        ({"a.jsonl": zstd(LINES)}, "not UTF-8.*needs its format's suffix"),
        ({"a.txt": PARQUET}, "not UTF-8.*needs its format's suffix"),
        ({"a.parquet": PARQUET[:-9]}, "cannot be read by the reader parquet"),
        ({"a.parquet": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"a.parquet": columnar({"content": ["a"]})}, 'no field "text". Its fields are: content'),
        ({"a.parquet": columnar({"text": ["a", None]})}, 'row 2: "text" is null'),
        ({"README.md": CARD, "small/a-0.parquet": PARQUET, "big/0.parquet": PARQUET}, "big, small"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        documents(write(tmp_path, files))


def test_a_second_start_reads_no_text_and_still_sees_an_edit(tmp_path, monkeypatch):
    file, reads = write(tmp_path, {"a.txt": "".join(DOCUMENTS)}) / "a.txt", []
    monkeypatch.setattr(
        formats, "read_text", lambda f: (reads.append(f) or p for p in read_text(f))
    )

    def start():
        dataset = problem(file, {"data.tokenizer": "huggingface", "data.vocab_size": 280}).prepare()
        return dataset.fingerprint(), dataset.train_batch(range(2), 8, 0)["tokens"].tolist()

    first = start()
    assert reads
    reads.clear()
    assert start() == first and not reads
    before = file.stat()
    file.write_text("".join(DOCUMENTS).replace("Note 1:", "Note 7:"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # The same size and date.
    assert start()[0]["train"] != first[0]["train"]


def test_a_subclass_that_reads_more_is_not_remembered(tmp_path):
    extra = ["a"]

    class More(register.problem["text_file"]):
        def documents(self, split):
            return [*super().documents(split), *extra]

    write(tmp_path, {"train.txt": "abc", "valid.txt": "abc"})
    before = More(Experiment(), tmp_path).prepare().fingerprint()
    extra.append("b")
    assert More(Experiment(), tmp_path).prepare().fingerprint() != before


READER = """
import json, sys, moe_transformer as moe
from pathlib import Path
def read(data):
    try:
        dataset = moe.register.problem["text_file"](moe.Experiment(), data).prepare()
        return dataset.fingerprint(), dataset.train_batch(range(2), 8, 0)["tokens"].tolist()
    except moe.UserError as error:
        return str(error)
tails = "/set", "/set/*.parquet", "/set/valid.jsonl.zst", "/none"
found = [[read(root + tail) for tail in tails] for root in sys.argv[1:]]
Path(sys.argv[1], "set/train-0.parquet").write_bytes(Path(sys.argv[1], "other").read_bytes())
Path(sys.argv[1], "set/train-1.parquet").write_bytes(Path(sys.argv[1], "other").read_bytes())
assert not any(isinstance(read(sys.argv[-1] + tail), str) for tail in ("/few", "/many"))
print(json.dumps([found, [read(r + "/set") for r in sys.argv[1:]], read("s3://private/a")]))
"""


@pytest.mark.slow
def test_buckets_and_the_hub_read_like_a_folder(tmp_path, monkeypatch):
    """In a process of its own, as the clients read their addresses when they are imported."""
    other = columnar({"id": range(40), "Text": DOCUMENTS[::-1]}, row_group_size=7)
    write(
        tmp_path,
        {"set/train-0.parquet": PARQUET, "set/valid.jsonl.zst": zstd(LINES), "other": other},
    )
    sizes = {"few": 2, "many": 8}
    write(tmp_path, {f"{k}/{n}.txt": "abc" for k, size in sizes.items() for n in range(size)})
    monkeypatch.setattr(Handler, "disable_nagle_algorithm", True)  # Or each reply takes 40 ms.
    listings, hub_tree = [], Handler.hub_tree
    monkeypatch.setattr(Handler, "hub_tree", lambda *a: (listings.append(a[1]), hub_tree(*a)))
    roots = str(tmp_path), "s3://bucket", "gs://bucket", "hf://datasets/lab/corpus"
    with serving(tmp_path) as variables:
        done = subprocess.run(
            [sys.executable, "-c", READER, *roots],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert done.returncode == 0, done.stderr
    (local, *remote), edited, refused = json.loads(done.stdout)
    for found in remote:
        assert found[:3] == local[:3] and "does not exist" in found[3]
    assert all(own == edited[0] != local[0] for own in edited) and np.any(local[0][1])
    assert "s3://private/a cannot be reached" in refused
    assert 0 < listings.count("many") == listings.count("few")
