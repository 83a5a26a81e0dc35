import json

import pytest

from moe_transformer import Experiment, UserError, register
from moe_transformer.data import Label, Task, Text
from tests.problems.files import examples, write

ROWS = [('Où, "ma"\ncarte?', "1"), ("b; c", "2")]
CSV = 'text,label\n"Où, ""ma""\ncarte?",1\n"b; c",2\n'


def json_lines(rows):
    return "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)


def read(folder, files, config=None):
    return examples("text_classification", write(folder, files), config)


@pytest.mark.parametrize(
    ("files", "config"),
    [
        ({"train.csv.gz": CSV.replace("label", "category"), "categories.json": "[]"}, None),
        ({"a.csv": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"}, None),
        ({"a.csv": 'Text; Label\n"Où, ""ma""\ncarte?"; 1 \n"b; c";2;\n'}, None),
        ({"a.csv": "sep=,\n" + CSV}, None),
        ({"a.csv": CSV + "text,label\n"}, None),
        (
            {"a.csv": '1,x,"Où, ""ma""\ncarte?"\n2,y,b; c'},
            {"data.text_key": "3", "text_classification.label_key": "1"},
        ),
        ({"train.json": json_lines([(ROWS[0][0], 1), (ROWS[1][0], 2.0)])}, None),
        ({"train/0.json": json_lines(ROWS)}, None),
    ],
)
def test_every_form_gives_the_same_examples(tmp_path, files, config):
    assert read(tmp_path, files, config) == {"train": ROWS}


def test_a_cell_may_be_long(tmp_path):
    assert read(tmp_path, {"a.csv": CSV + "x" * 200_000 + ",1"})["train"][2][0] == "x" * 200_000


def test_the_classes_are_those_of_all_splits_and_odd_ones_are_reported(tmp_path, caplog):
    files = {"train.jsonl": json_lines([("x", "a"), ("y", "A")]), "test.csv": "text,y\nz,new"}
    problem = register.problem["text_classification"](Experiment(), write(tmp_path, files))
    assert problem.prepare().tasks == (Task(Text(), Label(("A", "a", "new"))),)
    assert caplog.text.count('"A" and "a" count as two classes') == 1
    assert "no training example has: new" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xlsx": "x"}, "has no files of rows.*It has: a.xlsx"),
        ({"a.csv": "text,label\n"}, "a.csv has no examples"),
        ({"a.csv": CSV.encode("cp1252")}, "line 2 is not UTF-8"),
        ({"a.csv": CSV + "d, e,1\n"}, "line 5 has 3 column.*and line 1 has 2"),
        ({"a.csv": CSV + '"d,1\ne,2\n'}, "line 5 is not valid CSV"),
        ({"a.csv": CSV + "d, \n"}, 'line 5: "label" is " ", not one class'),
        ({"a.csv": "text,label,\nd, e,1\n"}, "line 2 has 3 column"),
        ({"a.csv": "text,label\n,a\n ,b"}, "every example.*has a blank text"),
        ({"a.csv": "Survey\n" + CSV}, "line 2 has 2 column.*nothing above the table"),
        ({"a.csv": "text,label,label\na,b,c"}, 'has "label" twice'),
        ({"a.csv": "body,label\na,b"}, "body, label.*data.text_key"),
        ({"a.csv": "text,x,y\na,b,c"}, "text, x, y.*text_classification.label_key"),
        ({"a.jsonl": json_lines([("a", [1, 2])])}, r"line 1.*\[1, 2\], not one class"),
        ({"a.jsonl": json_lines([("a", 0.5)])}, "0.5, not one class"),
        ({"a.jsonl": json_lines([("a", "x"), ("b", "x")])}, 'has the class "x"'),
    ],
)
def test_bad_data_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files)
