import json

import pytest

from moe_transformer import Experiment, UserError, register
from tests.problems.files import write


def problem(path, config=None):
    return register.problem["text_file"](Experiment(config), path)


def read(path, config=None):
    data = problem(path, config)
    texts = {s: ["".join(document) for document in data.documents(s)] for s in data.splits()}
    return {split: [text for text in documents if text] for split, documents in texts.items()}


def rows(texts, key="text"):
    return "".join(json.dumps({key: text}) + "\n" for text in texts)


def test_a_file_is_split_by_characters_as_nanogpt_does(tmp_path):
    write(tmp_path, {"test.txt": "é" * 1_003_854 + "v" * 111_540})
    assert read(tmp_path / "test.txt") == {
        "train": ["é" * 1_003_854],
        "validation": ["v" * 111_540],
    }


def test_json_lines_are_split_by_rows(tmp_path):
    texts = [*"abcdefgh", "two\nlines", "a long last row"]
    write(tmp_path, {"a.jsonl": "\n" + rows(["", *texts], "body")})
    assert read(tmp_path / "a.jsonl", {"data.text_key": "body"}) == {
        "train": texts[:9],
        "validation": texts[9:],
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"wiki.train.txt": "a", "wiki.valid.txt.gz": "b", "Test.TXT": "c", ".x/dev.txt": "d"},
            {"train": ["a"], "validation": ["b"], "test": ["c"]},
        ),
        (
            {"train-00001.jsonl.gz": rows("bc"), "train-00000.jsonl": rows("a"), "dev.txt": "d"},
            {"train": ["a", "b", "c"], "validation": ["d"]},
        ),
        (
            {"train/a_test.txt": "a", "val/b.txt": "b"},
            {"train": ["a"], "validation": ["b"]},
        ),
        (
            {"contest.txt": "abcde", "strain.txt": "fghij"},
            {"train": ["abcde", "fghi"], "validation": ["j"]},
        ),
        (
            {"train.txt": "abcdefghij", "test.txt": "t"},
            {"train": ["abcdefghi"], "validation": ["j"], "test": ["t"]},
        ),
        ({"test.txt": "t"}, {"test": ["t"]}),
        ({"test.txt": "t", "test.txt.gz": "t"}, {"test": ["t"]}),
    ],
)
def test_a_folder_is_split_by_name(tmp_path, files, expected):
    assert read(write(tmp_path, files)) == expected
    assert set(problem(tmp_path).prepare().fingerprint()) == set(expected)


def test_skipped_files_are_reported(tmp_path, caplog):
    write(tmp_path, {"test.txt": "a", "README.txt": "b", "train.csv": "c"})
    assert read(tmp_path) == {"test": ["a"]}
    assert "README.txt, train.csv" in caplog.text


@pytest.mark.parametrize(("suffix", "text"), [("txt", "a\nb\n" * 9), ("jsonl", rows("abc"))])
def test_path_gzip_bom_and_crlf_leave_the_fingerprint_alone(tmp_path, suffix, text):
    files = {f"a.{suffix}": text, f"b.{suffix}.gz": "\ufeff" + text.replace("\n", "\r\n")}
    write(tmp_path, files)
    clean, other = (problem(tmp_path / name).prepare().fingerprint() for name in files)
    assert clean == other


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no text, JSON Lines, .* files"),
        ({"a.txt": ""}, "a.txt is empty"),
        ({"train.txt": "a", "val.txt": "\ufeff\r\n"}, "val.txt is empty"),
        ({"a.jsonl": rows([""])}, "a.jsonl is empty"),
        ({"a.jsonl": rows("a")}, "one row, too few"),
        ({"a.jsonl": rows("a") + '{"text": "b'}, "a.jsonl, line 2 is not valid JSON"),
        ({"a.jsonl": "[" * 100_000}, "line 1 cannot be read as JSON"),
        ({"a.jsonl": "\n[1]"}, "line 2 is not a JSON object"),
        ({"a.jsonl": rows("a", "body")}, "line 1 has no field.*body.*data.text_key"),
        ({"a.jsonl": rows([None])}, "line 1.*null, not a string"),
        ({"a.jsonl": rows(["a", "\ud83d"])}, "line 2 has a lone surrogate"),
        ({"train.txt": "a", "notes.txt": "b"}, "notes.txt names no split"),
        ({"train_val.txt": "a"}, "both train and validation"),
    ],
)
def test_bad_data_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        problem(write(tmp_path, files)).prepare().fingerprint()


def test_data_must_be_given_and_exist(tmp_path):
    with pytest.raises(UserError, match="needs --data"):
        problem(None).prepare()
    with pytest.raises(UserError, match="nowhere does not exist"):
        problem(tmp_path / "nowhere").prepare()
