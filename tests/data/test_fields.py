"""A plug-in's named fields reach the batch, and its sequences stay together."""

import numpy as np
import pytest

from moe_transformer import UserError
from moe_transformer.data import BlendProblem, MaskedProblem
from moe_transformer.data.examples import dataset as example_dataset
from tests.bodies import body_config

CONFIG = body_config("attention_lm_moe").override({"train.batch_size": 4})
TEXTS = [f"q{n}|{'y' * (1 + n % 3)}|{'n' * (1 + n % 4)}" for n in range(30)]


class Preferences(MaskedProblem):
    fields = {"chosen": bool, "number": int, "half": float}  # noqa: RUF012

    def splits(self):
        return "train", "validation"

    def examples(self, split):
        return [(None, text) for text in TEXTS]

    def tokenize(self, text, tokenizer):
        prompt, *replies = text.split("|")
        sequences = []
        for reply in replies:
            ids = tokenizer.encode(prompt + reply)
            mask = np.arange(len(ids)) >= len(prompt)
            fields = {"chosen": "y" in reply, "number": int(prompt[1:]), "half": ids / 2}
            sequences.append({"tokens": ids, "mask": mask, **fields})
        return sequences


def texts_in(batch):
    """Reads each pair of segments back, and checks its fields."""
    for b, segments in enumerate(batch["segments"]):
        for first in range(1, segments.max(), 2):
            sides = [(b, segments == segment) for segment in (first, first + 1)]
            (number,) = {*batch["number"][sides[0]], *batch["number"][sides[1]]}
            replies = []
            for side, is_chosen in zip(sides, (True, False), strict=True):
                assert set(batch["chosen"][side]) == {is_chosen}
                assert batch["positions"][side].tolist() == list(range(side[1].sum()))
                assert bytes(batch["tokens"][side].tolist()).startswith(b"q%d" % number)
                replies.append(bytes(batch["targets"][side][batch["weights"][side] > 0].tolist()))
            yield f"q{number}|{b'|'.join(replies).decode()}"


@pytest.mark.parametrize("most_examples", [100, 0], ids=["packed once", "lanes"])
def test_fields_reach_the_batch_under_their_names(monkeypatch, most_examples):
    monkeypatch.setattr(example_dataset, "_MOST_EXAMPLES", most_examples)
    dataset = Preferences(CONFIG).prepare()
    batch = dataset.train_batch(range(80), 24, 0)
    assert set(texts_in(batch)) == set(TEXTS)
    dtypes = {"chosen": bool, "number": np.int32, "half": np.float32}
    assert {name: batch[name].dtype for name in dtypes} == dataset.fields == dtypes
    np.testing.assert_array_equal(2 * batch["half"] * batch["weights"], batch["targets"])
    assert not batch["number"][batch["segments"] == 0].any()
    evaluated = [
        text for rows in dataset.eval_batches("validation", 4, 24) for text in texts_in(rows)
    ]
    assert sorted(evaluated) == sorted(TEXTS)


def test_a_loop_can_read_the_examples_as_they_were_given():
    source = Preferences(CONFIG).prepare().source("train")
    assert (len(source), source[7]) == (30, (None, TEXTS[7]))


def test_a_blend_carries_the_fields_that_all_its_sources_have():
    def blend(other):
        class Both(BlendProblem):
            def parts(self):
                return {"a": (Preferences(CONFIG), 1), "b": (other(CONFIG), 1)}

        return Both(CONFIG).prepare()

    assert set(texts_in(blend(Preferences).train_batch(range(80), 24, 0))) == set(TEXTS)
    with pytest.raises(UserError, match="a and b have different fields"):
        blend(type("Plain", (Preferences,), {"fields": {}}))


@pytest.mark.parametrize(
    ("fields", "tokenized", "message"),
    [
        ({}, {"tokens": [1, 2], "mask": True, "x": 1}, "needs tokens, mask. Declare each"),
        ({"x": int}, ([1, 2], [0, 1]), "has tokens, mask, and needs tokens, mask, x"),
        ({"x": int}, {"tokens": [1, 2], "mask": True, "x": 0.5}, "x of type int32.*has float64"),
        ({}, ([1, 2], [1, 1, 1]), r"mask of type bool for each of its 2 ids.*\(3,\)"),
        ({}, ([1, 2], [1, 0]), "an id to learn after the first"),
        ({}, ([1], [1]), "two or more ids"),
        ({}, None, "must give"),
        ({"weights": float}, None, "cannot name a field 'weights'"),
        ({"x": str}, None, "Use int, float or bool"),
    ],
)
def test_a_mistake_in_the_fields_is_named(fields, tokenized, message):
    kind = type("Slip", (Preferences,), {"fields": fields, "tokenize": lambda *_: tokenized})
    with pytest.raises(UserError, match=message):
        kind(CONFIG).prepare().train_batch(range(1), 8, 0)
