"""A plug-in reader works wherever files are read, and nothing that it gave goes stale."""

import gzip
import json
import re
from pathlib import Path

import pytest

import moe_transformer as moe
from moe_transformer import Experiment, UserError, register
from tests.bodies import body_config
from tests.problems.files import examples, write

ROWS = [
    {"text": f"text {n}", "label": n % 2, "en": "a", "de": "b", "prompt": "q", "completion": str(n)}
    for n in range(4)
]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(register.reader, "plug_ins", {})


def install(change=lambda row: row, name="array"):
    @register.reader(name)
    def json_array(file, wanted):
        return map(change, json.loads(file.read_text()))


def documents(path):
    groups = register.problem["text_file"](Experiment(), path).document_groups()
    return ["".join(pieces) for group in groups for pieces in group.documents()]


def targets(problem, path):
    dataset = register.problem[problem](body_config("multimodel"), path).prepare()
    return dataset.fingerprint(), dataset.train_batch(range(4), 64, 0)["targets"].tolist()


@pytest.mark.parametrize("problem", ["text_file", "chat", "text_classification", "parallel_text"])
def test_a_reader_gives_each_problem_what_json_lines_would(tmp_path, problem):
    install()
    lines = "\n".join(map(json.dumps, ROWS))
    write(tmp_path / "a", dict.fromkeys(["train.ARRAY", "valid/0.array"], json.dumps(ROWS)))
    write(tmp_path / "b", dict.fromkeys(["train.jsonl", "valid/0.jsonl"], lines))
    assert targets(problem, tmp_path / "a") == targets(problem, tmp_path / "b")


@pytest.mark.parametrize(("problem", "name"), [("text_file", "array"), ("chat", "json")])
def test_an_edit_to_a_reader_reaches_the_rows(tmp_path, problem, name):
    file = write(tmp_path, {f"a.{name}": json.dumps(ROWS)}) / f"a.{name}"
    install(name=name)
    before = targets(problem, file)
    install(lambda row: row | {"text": "other", "completion": "other"}, name)
    assert all(old != new for old, new in zip(before, targets(problem, file), strict=True))


def test_prepare_reads_by_a_reader_and_notices_an_edit_to_it(tmp_path):
    data = write(tmp_path / "raw", {"a.array": json.dumps(ROWS), "b.txt": "more"})
    install()
    assert moe.prepare(data, tmp_path / "out", workers=8)["documents"] == {"train": 5}
    install(lambda row: row["text"].upper())
    with pytest.raises(UserError, match=r"a\.array now gives other tokens"):
        moe.prepare(data, tmp_path / "out")


def test_lists_of_cells_are_a_table_with_a_header(tmp_path):
    install()
    cells = [["Text", "label"], ["a", 1], [None, None], ["b", 2]]
    write(tmp_path, {"a.array": json.dumps(cells)})
    assert examples("text_classification", tmp_path) == {"train": [("a", "1"), ("b", "2")]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[", r"a\.array cannot be read by the reader array \(JSONDecodeError"),
        ('["a", 3]', r"a\.array, row 2: the reader array gave 3"),
        ('[{"body": "a"}]', r'a\.array, row 1 has no field "text"'),
    ],
)
def test_a_fault_names_the_file_and_the_reader(tmp_path, content, message):
    install()
    with pytest.raises(UserError, match=message):
        documents(write(tmp_path, {"a.array": content}))


def test_the_manuals_reader_works(tmp_path):
    page = (Path(__file__).parents[2] / "docs/data.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n([^`]*@register.reader[^`]*)```", page)
    exec(code, {"__name__": "manual"})
    xml = b"<rows><row><text>one</text></row><row><text>two</text></row></rows>"
    (tmp_path / "a.xml").write_bytes(xml)
    (tmp_path / "b.xml.gz").write_bytes(gzip.compress(xml))
    assert documents(tmp_path) == 2 * ["one", "two"]
