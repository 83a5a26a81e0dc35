"""Folders as people lay them out: which files are read, as which split, and with which classes."""

import io
import json
import logging
import tarfile

import numpy as np
import PIL.Image
import pytest

from moe_transformer import Experiment, UserError, register
from moe_transformer.data import read_image, read_lines
from tests.problems.files import examples, write

SPLITS = ("train", "validation", "test")


def splits_of(folder, names, config=None):
    """Each file holds its own name."""
    write(folder, {n: json.dumps({"text": n}) if "json" in n else n for n in names})
    problem = register.problem["text_file"](Experiment(config), folder)
    return {
        split: ["".join(text) for text in problem._read(own)]
        for split, own in problem._files.items()
    }


@pytest.mark.parametrize(
    "names",
    [
        ("training_data/train.txt", "training_data/valid.txt", "training_data/test.txt"),
        ("trainset.txt", "devset.txt", "testset.txt"),
        ("StoriesTrain.txt", "StoriesValid.txt"),
        ("storiestrain.txt", "storiesvalid.txt"),
        ("my train data.txt", "my val data.txt"),
        ("tiny_stories_v2_train.txt", "valid.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("Training Corpus.txt", "Dev Sentences.txt"),
        ("training_data/wiki_train.txt", "training_data/books_dev.txt"),
        ("mytrain.txt", "myval2.txt"),
        ("train.ndjson", "valid.ndjson"),
        ("train/test.txt", "val/train.txt"),
    ],
)
def test_each_file_has_its_own_split(tmp_path, names):
    assert splits_of(tmp_path, names) == {s: [n] for s, n in zip(SPLITS, names, strict=False)}


@pytest.mark.parametrize(
    ("read", "skipped"),
    [
        (["Emma.txt", "The Great Train Robbery.txt"], []),
        (["emma.txt", "the_great_train_robbery.txt"], []),
        (["DevOps.txt", "License to Kill.txt", "license_plates.txt"], []),
        (["a.txt"], ["LICENSE-MIT.txt", "MIT-LICENSE.txt", "readme_en.txt", "vocab.txt"]),
        (["a.txt"], ["a.tar.gz", "a.raw", "a_vocab.txt"]),
        (["vocabulary.txt"], []),
    ],
)
def test_titles_are_no_splits_and_paperwork_is_no_data(tmp_path, read, skipped):
    assert splits_of(tmp_path, read + skipped) == {"train": read}


@pytest.mark.parametrize(
    "names",
    [["train/a.txt", "train/test.txt"], ["a.txt", "a.BPE32k.txt"], ["a.txt", "trainset.txt"]],
)
def test_an_ambiguous_folder_is_refused_until_its_files_are_named(tmp_path, names):
    with pytest.raises(UserError, match=r"set data\.train_files"):
        splits_of(tmp_path, names)
    named = {"data.train_files": names[1], "data.test_files": names[0]}
    assert splits_of(tmp_path, names, named) == {"train": names[1:], "test": names[:1]}


def test_files_are_named_by_path_folder_or_pattern_and_are_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("moe_transformer_problems"), "handlers", [caplog.handler])
    caplog.set_level("INFO", "moe_transformer_problems")
    names = ["a/1.md", "a/2.md", "b/test.txt", "c, [d].txt", "left.txt"]
    named = {"data": {"train_files": "a/*.md, b", "validation_files": "c, [d].txt"}}
    assert splits_of(tmp_path, names, named) == {"train": names[:3], "validation": [names[3]]}
    assert "train: 3 files, 22 bytes: a/1.md, a/2.md, b/test.txt" in caplog.text
    with pytest.raises(UserError, match="nothing matches no data"):
        splits_of(tmp_path, names, {"data.train_files": "nothing"})
    with pytest.raises(UserError, match="both name"):
        splits_of(tmp_path, names, {"data": {"train_files": "*.txt", "test_files": "left.txt"}})


def png(array, kind="PNG"):
    PIL.Image.fromarray(array).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("folders", "config", "splits"),
    [
        (["TrainSet/cat", "TrainSet/dog", "TestSet/cat"], {}, {"train": "cat dog", "test": "cat"}),
        (
            ["all/train/cat", "all/train/dog", "all/test/dog"],
            {},
            {"train": "cat dog", "test": "dog"},
        ),
        (["cat/train", "dog/train", "dog/test"], {}, {"train": "cat dog", "test": "dog"}),
        (
            ["Training Photos/cat", "Training Photos/dog", "Test Pics/cat"],
            {},
            {"train": "cat dog", "test": "cat"},
        ),
        (["bullet train", "test tube"], {}, {"train": "bullet train test tube"}),
        (["train/bullet_train", "train/test_tube"], {}, {"train": "bullet_train test_tube"}),
        (
            ["a/cat", "a/dog", "b/dog"],
            {"data": {"train_files": "a", "test_files": "b/*"}},
            {"train": "cat dog", "test": "dog"},
        ),
    ],
)
def test_the_splits_and_classes_of_images(tmp_path, folders, config, splits):
    write(tmp_path, {f"{folder}/x.png": png(np.zeros((2, 2), np.uint8)) for folder in folders})
    found = examples("image_classification", tmp_path, config)
    assert {split: " ".join(c for _, c in some) for split, some in found.items()} == splits


@pytest.mark.parametrize(("dtype", "kind"), [(np.int32, "TIFF"), (np.uint16, "PNG")])
def test_an_image_that_would_be_black_is_refused(tmp_path, dtype, kind):
    write(tmp_path, {"a": png(np.full((2, 2), 200, dtype), kind)})
    with pytest.raises(UserError, match=r"[Ss]ave it with 8"):
        read_image(tmp_path / "a")


def test_a_stray_carriage_return_shifts_no_pair_and_other_files_are_no_pairs(tmp_path):
    files = {"c.en": "one\rx\ntwo\nthree\n", "c.de": "eins\nzwei\ndrei\ry\n"}
    write(tmp_path, files | {"vocab.en": "a\n", "vocab.de": "b\n"})
    pairs = [("one\rx", "eins"), ("two", "zwei"), ("three", "drei\ry")]
    assert examples("parallel_text", tmp_path) == {"train": pairs}
    with pytest.raises(UserError, match="two versions of one text"):
        examples("parallel_text", write(tmp_path, {"c.bpe.en": "a\n", "c.bpe.de": "b\n"}))


@pytest.mark.parametrize(
    "text", [b"a\n\nb", b"a\r\n\r\nb\r\n", b"a\r\rb\r", b"a\r\rb\n", b"a\r\r\n\r\r\nb"]
)
def test_each_line_ending_gives_the_same_lines(text):
    assert list(read_lines(io.BytesIO(text))) == ["a", "", "b"]


def test_text_file_reads_a_tables_column_and_refuses_an_archive(tmp_path):
    write(tmp_path, {"a.csv": 'id,text\n1,"one, two"\n2,three\n'})
    problem = register.problem["text_file"](Experiment(), tmp_path / "a.csv")
    assert [list(problem.documents(s)) for s in SPLITS[:2]] == [[["one, two"]], [["three"]]]
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.csv")
    with pytest.raises(UserError, match="is an archive"):
        register.problem["text_file"](Experiment(), tmp_path / "a.tar.gz").prepare()


def test_cells_keep_their_spaces_and_whole_numbers_are_one_class(tmp_path):
    write(
        tmp_path,
        {"a.csv": 'label,text\n1.0,  a\n1, "b"\n2.5,c\n', "b.csv": 'label, text\n1, "a,"\n2, b'},
    )
    found = [examples("text_classification", tmp_path / f"{name}.csv")["train"] for name in "ab"]
    assert found == [[("  a", "1"), ("b", "1"), ("c", "2.5")], [("a,", "1"), ("b", "2")]]


@pytest.mark.parametrize(("name", "rows"), [("id", 3), ("doc_id", 3), ("tweet", 10)])
def test_ids_are_not_taken_for_classes(tmp_path, name, rows):
    write(tmp_path, {"a.csv": f"{name},text\n" + "".join(f"{i},a\n" for i in range(rows))})
    with pytest.raises(UserError, match="seems to identify rows"):
        examples("text_classification", tmp_path / "a.csv")
