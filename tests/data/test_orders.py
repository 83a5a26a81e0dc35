"""The packer loses and repeats no example, and a host does only its own rows' work."""

import collections

import numpy as np
import pytest

from moe_transformer.data import ExampleProblem, MaskedProblem, Source
from moe_transformer.data.examples import dataset as example_dataset
from tests.bodies import body_config
from tests.data.test_examples import CONFIG, unpacked

PAIRS = [(str(i), "x" * (i * i % 13)) for i in range(3000)]


class Listed(Source):
    def __init__(self, name):
        self.name, self.reads = name, 0

    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        self.reads += 1
        return PAIRS[index]

    def fingerprint(self):
        return self.name


def prepared(source, batch_size=16, kind=ExampleProblem):
    class Own(kind):
        def splits(self):
            return "train", "validation"

        def examples(self, split):
            return source

    return Own(CONFIG.override({"train.batch_size": batch_size})).prepare()


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(example_dataset, "_MOST_EXAMPLES", 0)
    monkeypatch.setattr(example_dataset, "_SURVEY_ROWS", 16)


class Grows(ExampleProblem):
    def rearrange(self, inputs, targets, seed):
        return inputs, np.append(targets, [ord("x")] * (seed % 7 % 3)).astype(np.int32)


@pytest.mark.parametrize("kind", [ExampleProblem, Grows])
def test_an_epoch_has_every_example_once_in_a_new_order(kind):
    dataset = prepared(Listed("small"), kind=kind)
    rows = round(1 / dataset.epochs(1, 16))
    batches = (dataset.train_batch(range(n * rows, (n + 1) * rows), 16, 3) for n in range(2))
    first, second = ([*unpacked(batch)] for batch in batches)
    for epoch in (first, second):
        assert sorted(given for given, _ in epoch) == sorted(given for given, _ in PAIRS)
    assert first != second and (sorted(first) == sorted(second)) == (kind is ExampleProblem)


def test_lanes_take_each_example_once_in_each_pass(large):
    seen = [*unpacked(prepared(Listed("one lane"), 1).train_batch(range(3300), 16, 3))]
    assert sorted(seen[:3000]) == sorted(seen[3000:6000]) == sorted(PAIRS)
    dataset = prepared(Listed("many lanes"))
    early = collections.Counter(unpacked(dataset.train_batch(range(1200), 16, 3)))
    assert set(early.values()) == {1}
    assert set(unpacked(dataset.train_batch(range(2200), 16, 3))) == set(PAIRS)


def test_a_host_reads_only_its_lanes_and_resumes_without_reading_the_past(large):
    def rows(source, places, steps):
        dataset = prepared(source)
        dataset.epochs(1, 16)
        source.reads = 0
        spans = (range(16 * step + places.start, 16 * step + places.stop) for step in steps)
        return np.array([dataset.train_batch(span, 16, 0)["inputs"] for span in spans])

    whole, host, resumed = Listed("a"), Listed("b"), Listed("a")
    right = rows(whole, range(16), range(60))
    np.testing.assert_array_equal(rows(host, range(5, 6), range(60)), right[:, 5:6])
    np.testing.assert_array_equal(rows(resumed, range(16), [59]), right[59:])
    assert host.reads < whole.reads / 8 and resumed.reads < whole.reads / 8


def test_a_loss_mask_reaches_the_batch_and_a_long_example_is_counted():
    class Capitals(MaskedProblem):
        def splits(self):
            return "train", "validation"

        def examples(self, split):
            return [(None, text) for text in ("aBcDE", "fG", "far too LONG to fit")]

        def tokenize(self, text, tokenizer):
            return tokenizer.encode(text), [letter.isupper() for letter in text]

    dataset = Capitals(body_config("attention_lm_moe")).prepare()
    for batch in (dataset.train_batch(range(1), 6, 0), next(dataset.eval_batches("train", 1, 6))):
        assert bytes(batch["tokens"][0].tolist()) == b"aBcDf\0"
        assert bytes(batch["targets"][batch["weights"] > 0].tolist()) == b"BDEG"
        assert batch["weights"].tolist() == [[1, 0, 1, 1, 1, 0]]
    assert dataset.counts("train", 6) == (4, 4, 1)
