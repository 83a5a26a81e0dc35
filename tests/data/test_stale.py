"""Whatever is cached gives what an empty cache would, after any edit to a plug-in or to us."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from moe_transformer import Experiment, UserError, register
from moe_transformer.data import (
    ExampleProblem,
    MaskedProblem,
    Source,
    TextProblem,
    Tokenizer,
    cache,
    provenance,
)
from moe_transformer.data.examples import dataset as example_dataset
from moe_transformer.data.tokenizers.published import encode_alike
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer, identity
from tests.bodies import body_config
from tests.data.plug_ins import chars, install
from tests.problems.files import write

CONFIG = body_config("attention_lm_moe").override({"train.batch_size": 2})
WORDS = [f"word {n}" for n in range(40)]
RARE = "word 17"
"""It is not among the two examples of the survey, so no sample shows an edit that is about it."""


def masking(extra, folder):
    class Own(MaskedProblem):
        def examples(self, split):
            return [(None, word) for word in WORDS]

        def tokenize(self, text, tokenizer):
            ids = tokenizer.encode(text + extra * (text == RARE))
            return ids, np.ones(len(ids), bool)

    return Own(CONFIG)


def rearranging(extra, folder):
    class Own(ExampleProblem):
        def examples(self, split):
            return [("a", word) for word in WORDS]

        def rearrange(self, inputs, targets, seed):
            is_rare = bytes(targets.tolist()) == RARE.encode()
            return inputs, np.array([*targets, *extra.encode() * is_rare], np.int32)

    return Own(CONFIG)


def with_a_source(extra, folder):
    class Words(Source):
        def __len__(self):
            return len(WORDS)

        def __getitem__(self, index):
            return "a", WORDS[index] + extra * (WORDS[index] == RARE)

        def fingerprint(self):
            return "words"

    class Own(ExampleProblem):
        def examples(self, split):
            return Words()

    return Own(CONFIG)


def naming_its_files(extra, folder):
    class Own(TextProblem):
        def files_read(self):
            return [self.path]

        def documents(self, split):
            return [self.path.read_text() + extra]

    return Own(CONFIG, folder / "a.txt")


def with_a_tokenizer(extra, folder):
    install(chars(lambda text: text.replace(RARE, RARE + extra)))
    config = CONFIG.override({"data.tokenizer": "chars"})
    return register.problem["text_file"](config, folder / "a.txt")


def with_a_tokenizer_of_pairs(extra, folder):
    install(chars(lambda text: text + extra * (text == RARE)))

    class Own(ExampleProblem):
        def examples(self, split):
            return [("a", word) for word in WORDS]

    return Own(CONFIG.override({"data.tokenizer": "chars"}))


@pytest.fixture(autouse=True)
def own_registry_and_cache(tmp_path, monkeypatch):
    assert "bytes" in register.tokenizer
    monkeypatch.setattr(register.tokenizer, "plug_ins", dict(register.tokenizer.plug_ins))
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("order", ["packed once", "lanes", "lanes resumed"])
@pytest.mark.parametrize(
    "build",
    [
        *(masking, rearranging, with_a_source, naming_its_files),
        *(with_a_tokenizer, with_a_tokenizer_of_pairs),
    ],
)
def test_an_edit_to_a_plug_in_reaches_the_training_rows(tmp_path, monkeypatch, build, order):
    is_sampled = build is with_a_source and order == "lanes resumed"
    monkeypatch.setattr(example_dataset, "_SURVEY_EXAMPLES", 40 if is_sampled else 2)
    monkeypatch.setattr(example_dataset, "_SURVEY_ROWS", 8)
    monkeypatch.setattr(example_dataset, "_MOST_EXAMPLES", 100 if order == "packed once" else 0)
    write(tmp_path, {"a.txt": " ".join(WORDS)})

    def rows(extra, first):
        return build(extra, tmp_path).prepare().train_batch(range(first, 120), 20, 0)["targets"]

    first = 60 * (order == "lanes resumed")
    rows("", 0)
    edited = rows("!" * 10, first)
    assert ord("!") in edited
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(edited, rows("!" * 10, first))


def test_what_a_plug_in_tokenizer_made_leaves_no_file(tmp_path):
    write(tmp_path, {"a.txt": "some text"})
    with_a_tokenizer("", tmp_path).prepare().train_batch(range(1), 4, 0)
    assert {path.name.partition("-")[0] for path in (tmp_path / "cache/shards").iterdir()} == {
        "facts"
    }


def test_a_plug_in_vocabulary_is_learned_by_its_present_code(tmp_path):
    def learned(state):
        class Learner(chars()):
            learns = True

            @classmethod
            def train(cls, sample, vocab_size):
                return state

        install(Learner)
        config = Experiment({"data.tokenizer": "chars", "data.vocab_size": 257})
        return register.problem["text_file"](config, tmp_path / "a.txt").prepare().tokenizer.model

    write(tmp_path, {"a.txt": "some text"})
    assert [learned(b"old"), learned(b"new")] == [b"old", b"new"]


def test_our_vocabulary_follows_the_examples_of_a_plug_in_source(tmp_path):
    def tokens(extra):
        config = CONFIG.override({"data.tokenizer": "huggingface", "data.vocab_size": 300})
        problem = type(with_a_source(extra, tmp_path))(config)
        return len(problem.prepare().tokenizer.encode("zqzqzqzq"))

    assert tokens("") == 8 > tokens("zq" * 50)


def test_another_version_of_our_code_shares_no_entry(tmp_path, monkeypatch):
    def first_target():
        problem = register.problem["text_file"](Experiment(), tmp_path / "a.txt")
        return next(problem.prepare().eval_batches("train", 1, 4))["targets"][0, 0]

    write(tmp_path, {"a.txt": "some text"})
    with monkeypatch.context() as older:
        older.setattr(cache, "CODE_VERSION", "older")
        older.setattr(ByteTokenizer, "encode", lambda _, text: np.zeros(len(text), np.int32))
        assert first_target() == 0
    assert first_target() == ord("s")


def test_the_version_of_our_code_follows_its_source(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(provenance.__file__).parent, tmp_path / "data")
    monkeypatch.setattr(provenance, "__file__", str(copy / "provenance.py"))
    before = provenance._code_version()
    (copy / "tokenizers/chat.py").write_text("")
    assert provenance._code_version() != before


def test_a_card_that_moves_a_file_to_another_split_is_seen(tmp_path):
    def training_bytes(train, validation):
        splits = f"[{{split: train, path: {train}}}, {{split: dev, path: {validation}}}]"
        write(
            folder,
            {"README.md": f"---\nconfigs: [{{config_name: x, data_files: {splits}}}]\n---\n"},
        )
        dataset = register.problem["text_file"](Experiment(), folder).prepare()
        return dataset.counts("train", 8).bytes

    folder = write(tmp_path / "set", {"a.txt": "1", "b.txt": "22", "c.txt": "333"})
    assert training_bytes("[a.txt]", "[b.txt, c.txt]") == 1
    assert training_bytes("[a.txt, b.txt]", "[c.txt]") == 3


def words(*vocabulary):
    """A tokenizer of these words alone, which raises on any other."""

    class Words(Tokenizer):
        vocab_size, end_id = len(vocabulary) + 1, len(vocabulary)

        def encode(self, text):
            return np.array([vocabulary.index(word) for word in text.split()], np.int32)

        def decode(self, ids):
            return " ".join(vocabulary[i] for i in ids)

    return Words


@pytest.mark.parametrize(
    ("before", "after", "difference"),
    [
        (chars(), chars(str.lower), "gave .84, 104"),
        (chars(), chars(lambda text: text.replace("  ", " ")), "two +spac"),
        (chars(), type("Other", (chars(),), {"end_id": 0}), r"end_id was \[256\], and is \[0\]"),
        (chars(), type("Other", (chars(),), {"start_ids": ()}), "start_ids was"),
        (words("gnu", "yak"), words("yak", "gnu"), r"'gnu' gave \[0\], and gives \[1\]"),
        (words("gnu", "yak"), words("gnu", "emu"), r"'yak' gave \[1\], and gives an error"),
    ],
)
def test_tokenizers_of_one_name_and_state_differ_by_their_ids(tmp_path, before, after, difference):
    install(before)().save(tmp_path)
    old = identity(before())
    assert identity(install(after)()) != old
    with pytest.raises(UserError, match=f"chars gives other ids .*{difference}"):
        Tokenizer.load(tmp_path)


def test_an_edit_that_changes_no_id_leaves_a_saved_tokenizer_usable(tmp_path):
    install(chars())().save(tmp_path)
    install(type("Edited", (chars(),), {"decode": lambda self, ids: "?"}))
    assert Tokenizer.load(tmp_path).decode([97]) == "?"


def test_two_instances_that_read_a_constant_at_different_times_are_not_alike():
    constants = {"change": str}

    class Late(chars()):
        def __init__(self):
            super().__init__()
            self.change = constants["change"]

        def encode(self, text):
            return super().encode(self.change(text))

    first, twin = install(Late)(), Late()
    constants["change"] = str.upper
    assert encode_alike(first, twin) and not encode_alike(first, Late())
