"""Problems of inputs and targets: their rows, their order and their mixtures."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_transformer as moe
from moe_transformer.data import ExampleProblem, Image, Label
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer
from tests.bodies import body_config

CONFIG = body_config("transformer_moe")
END = ByteTokenizer().end_id


def prepared(pairs, splits=("train", "validation"), config=CONFIG):
    class Pairs(ExampleProblem):
        def splits(self):
            return splits

        def examples(self, split):
            return pairs

    return Pairs(config).prepare()


def unpacked(batch):
    """Each segment's input and target, read back with no help from the code under test."""
    for row in range(len(batch["tokens"])):
        for segment in range(1, batch["segments"][row].max() + 1):
            own = batch["segments"][row] == segment
            source = batch["inputs"][row, batch["input_segments"][row] == segment].tolist()
            target = batch["targets"][row, own].tolist()
            assert batch["tokens"][row, own].tolist() == [END, *target[:-1]]
            assert batch["positions"][row, own].tolist() == list(range(own.sum()))
            assert source[-1] == target[-1] == END
            yield tuple(ByteTokenizer().decode(ids[:-1]) for ids in (source, target))


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.text("abc", max_size=10)] * 2), min_size=1, max_size=30))
def test_evaluation_has_each_pair_once_or_counts_it_as_overlong(pairs):
    dataset = prepared(pairs)
    found = [pair for batch in dataset.eval_batches("validation", 3, 8) for pair in unpacked(batch)]
    assert sorted(found) == sorted(pair for pair in pairs if max(map(len, pair)) < 8)
    assert dataset.counts("validation", 8).overlong == len(pairs) - len(found)


def test_training_rows_are_full_even_and_the_same_in_any_range():
    pairs = [(str(i), "x" * (i % 7)) for i in range(500)]
    whole = prepared(pairs).train_batch(range(1000), 16, seed=3)
    part = prepared(pairs).train_batch(range(700, 720), 16, seed=3)
    for key in whole:
        np.testing.assert_array_equal(whole[key][700:720], part[key])
    visits = collections.Counter(unpacked(whole))
    assert set(visits) == set(pairs)
    assert max(visits.values()) - min(visits.values()) <= 4
    assert (whole["input_segments"] > 0).mean() > 0.7
    other = prepared(pairs).train_batch(range(700, 720), 16, seed=4)
    assert (other["inputs"] != part["inputs"]).any()


def test_a_tenth_is_held_out_and_never_trained_on():
    dataset = prepared([(str(i), "x") for i in range(200)], splits=("train",))
    held = {pair for batch in dataset.eval_batches("validation", 4, 8) for pair in unpacked(batch)}
    seen = set(unpacked(dataset.train_batch(range(600), 8, seed=0)))
    assert (len(held), len(seen), held & seen) == (20, 180, set())


def test_a_prepended_input_has_no_loss():
    dataset = prepared([("ab", "xyz")], config=body_config("attention_lm_moe"))
    (batch,) = dataset.eval_batches("validation", 1, 8)
    assert batch["weights"].tolist() == [[0, 0, 1, 1, 1, 1, 0, 0]]
    assert ByteTokenizer().decode(batch["targets"][0, 2:5]) == "xyz"


def test_an_aligned_model_refuses_unequal_lengths():
    with pytest.raises(moe.UserError, match=r"example 2 .* 1 input and 2 target tokens"):
        dataset = prepared([("a", "b"), ("a", "bc")], config=body_config("aligned"))
        list(dataset.eval_batches("validation", 1, 8))


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("copy", lambda source, target: source == target),
        ("reverse", lambda source, target: source == target[::-1]),
        ("unscramble", lambda source, target: sorted(source) == sorted(target)),
    ],
)
def test_generated_problems(name, holds, tmp_path):
    (path := tmp_path / "lines.txt").write_text("".join(f"line {i} of it\n" for i in range(40)))
    dataset = moe.register.problem[name](CONFIG, path if name == "unscramble" else None).prepare()
    pairs = list(unpacked(next(dataset.eval_batches("validation", 8, 32))))
    assert len(pairs) > 3 and all(holds(*pair) for pair in pairs)
    assert any(source != target for source, target in pairs) == (name != "copy")


def mixture(tmp_path, text):
    (tmp_path / "pairs.tsv").write_text("source\ttarget\n" + "a\tb\n" * 20)
    (tmp_path / "mixture.yaml").write_text(text)
    return moe.register.problem["mixture"](CONFIG, tmp_path / "mixture.yaml").prepare()


def test_a_mixture_takes_turns_by_weight_and_each_part_keeps_its_own_order(tmp_path):
    dataset = mixture(
        tmp_path,
        "no: {problem: parallel_text, data: pairs.tsv}\n"
        "back: {problem: reverse, weight: 3, settings: {generated.max_length: 4}}\n",
    )
    batches = [dataset.train_batch(range(8 * i, 8 * i + 8), 8, seed=0) for i in range(8)]
    back = [batch["inputs"] for batch in batches if batch["task"].name == "back"]
    alone = dataset.parts()[1].train_batch(range(48), 8, seed=0)
    np.testing.assert_array_equal(np.concatenate(back), alone["inputs"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {problem: copy}\na: {problem: reverse}", "given twice"),
        ("a: {problem: copy, wieght: 2}", "a.wieght"),
        ("a: {problem: copy, weight: 0}", "a.weight"),
        ("a: {problem: copy, weight: 1,5}", '"5" has no value'),
        ("a: {problem: copy, weight: }", "a.weight"),
        ("a: {problem: cpy}", "Did you mean copy"),
        ("a: {problem: copy, settings: {moe.k: 1}}", "moe.k is not a setting of copy"),
        ("a: {problem: mixture, data: mixture.yaml}", "a mixture too"),
        ("a: [", "not valid YAML"),
        ("a: &b {problem: copy}\nc: {<<: *b}", "merge key"),
        *(
            (f"a:\n  problem: parallel_text\n  data: {x}", "needs --data")
            for x in ("", "~", "null")
        ),
    ],
)
def test_a_bad_mixture_is_refused(tmp_path, text, message):
    with pytest.raises(moe.UserError, match=message):
        mixture(tmp_path, text)


def test_a_modality_takes_a_list_and_needs_its_brackets():
    class Slip(ExampleProblem):
        targets = Label

        def examples(self, split):
            return [("a", "x")]

    with pytest.raises(moe.UserError, match="with the brackets"):
        Slip(CONFIG).tasks()
    assert {Label(["x"]), Image([1, 1, 1])} == {Label(("x",)), Image((1, 1, 1))}


def test_copy_is_not_mistaken_for_reverse():
    copy, reverse = (moe.register.problem[n](CONFIG).prepare() for n in ("copy", "reverse"))
    assert copy.fingerprint() != reverse.fingerprint()
