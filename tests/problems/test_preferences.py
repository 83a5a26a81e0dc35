"""The problems preference, prompts and arithmetic."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from moe_transformer import Experiment, UserError, register
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer

ASKED = [{"role": "user", "content": "Sky?"}]
BLUE, GREEN = ([{"role": "assistant", "content": text}] for text in ("blue", "green"))
TEXT = [("Sky is ", "blue"), ("Sky is ", "green")]
CHAT = [("User:\nSky?\nAssistant:\n", f"{text}\n") for text in ("blue", "green")]
SYSTEM = [{"role": "system", "content": "Be brief."}]
WITH_SYSTEM = [(f"System:\nBe brief.\n{asked}", reply) for asked, reply in CHAT]


def written(path, row):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
            csv.writer(file).writerows([row, cells])
    else:
        path.write_text(json.dumps(row))
    return path


def first(name, path):
    problem = register.problem[name](Experiment(), path)
    return problem, next(iter(problem.examples("train")))[1]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"prompt": "Sky is ", "chosen": "blue", "rejected": "green"}, TEXT),
        ({"Chosen": "Sky is blue", "Rejected": "Sky is green"}, TEXT),
        ({"prompt": ASKED, "chosen": BLUE, "rejected": GREEN}, CHAT),
        ({"chosen": ASKED + BLUE, "rejected": ASKED + GREEN}, CHAT),
        ({"prompt": "Sky?", "chosen": ASKED + BLUE, "rejected": ASKED + GREEN}, CHAT),
        ({"prompt": "Sky?", "chosen": BLUE, "rejected": GREEN}, CHAT),
        ({"system": "", "prompt": "Sky?", "chosen": "blue", "rejected": "green"}, CHAT),
        ({"prompt": ASKED, "chosen": ASKED + BLUE, "rejected": ASKED + GREEN}, CHAT),
        ({"prompt": SYSTEM, "chosen": ASKED + BLUE, "rejected": ASKED + GREEN}, WITH_SYSTEM),
        ({"prompt": ASKED, "chosen": "blue", "rejected": "green"}, CHAT),
    ],
)
def test_every_form_of_a_pair(tmp_path, suffix, row, wanted):
    problem, text = first("preference", written(tmp_path / f"rows.{suffix}", row))
    sides = problem.tokenize(text, tokenizer := ByteTokenizer())
    found = [[side["tokens"][keep] for keep in (~side["mask"], side["mask"])] for side in sides]
    assert [tuple(map(tokenizer.decode, parts)) for parts in found] == wanted
    assert all(tokenizer.end_id in learned for _, learned in found)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("preference", {"prompt": "a", "chosen": "b"}, 'line 1 has no "rejected"'),
        (
            "preference",
            {"question": "a", "chosen": "b", "rejected": "c"},
            '"question" and no "prompt"',
        ),
        (
            "preference",
            {"chosen": ASKED, "rejected": ASKED + BLUE},
            '"chosen" must end with a reply',
        ),
        ("preference", {"chosen": BLUE, "rejected": GREEN}, "share no message"),
        ("preference", {"prompt": "a", "chosen": True, "rejected": "c"}, "neither a text nor"),
        ("prompts", {"question": "a"}, 'no "prompt". Its fields are: question'),
        ("prompts", {"prompt": ""}, "empty"),
        ("prompts", {"prompt": str(ASKED)}, "is not JSON"),
        ("prompts", {"prompt": ASKED + BLUE}, "ends with the assistant"),
    ],
)
def test_a_mistake_names_its_row(tmp_path, name, row, message):
    with pytest.raises(UserError, match=message):
        first(name, written(tmp_path / "rows.jsonl", row))


def test_a_reward_gets_all_of_a_prompts_row(tmp_path):
    row = {"prompt": ASKED, "Answer": 7, "tests": ["a", "b"]}
    assert json.loads(first("prompts", written(tmp_path / "rows.parquet", row))[1]) == row


@pytest.mark.parametrize(("digits", "count"), [(1, 100), (9, 5120)])
def test_arithmetic_is_right_and_holds_its_questions_out(digits, count):
    problem = register.problem["arithmetic"](
        Experiment({"arithmetic": {"digits": digits, "operation": "subtract"}})
    )
    rows = [json.loads(text) for split in problem.splits() for _, text in problem.examples(split)]
    assert len({row["prompt"] for row in rows}) == len(rows) == count
    assert all(str(eval(row["prompt"][:-1])) == row["answer"] for row in rows)
