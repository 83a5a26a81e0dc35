import itertools
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_transformer import Experiment, UserError
from moe_transformer.data import TextProblem

END = 256
SUBWORDS = {"data.tokenizer": "sentencepiece", "data.vocab_size": 5000}
DOCUMENTS = st.lists(st.text(min_size=1, max_size=20), min_size=1, max_size=5)
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def prepare(documents, config=None, tokenizer=None):
    class Own(TextProblem):
        def documents(self, split):
            return documents() if callable(documents) else documents

    return Own(Experiment(config), None).prepare(tokenizer)


def targets(dataset, split="train"):
    batches = dataset.eval_batches(split, 3, 5)
    return [int(t) for batch in batches for t in batch["targets"][batch["weights"] > 0]]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_documents_are_packed_with_segments_and_positions():
    (batch,) = prepare(["ab", "", ["c", "de"]]).eval_batches("validation", 3, 5)
    a, b, c, d, e = b"abcde"
    assert {name: x.tolist() for name, x in batch.items()} == {
        "tokens": [[END, a, b, END, c], [d, e, 0, 0, 0], [0] * 5],
        "targets": [[a, b, END, c, d], [e, END, 0, 0, 0], [0] * 5],
        "segments": [[1, 1, 1, 2, 2], [1, 1, 0, 0, 0], [0] * 5],
        "positions": [[0, 1, 2, 0, 1], [0, 1, 0, 0, 0], [0] * 5],
        "weights": [[1] * 5, [1, 1, 0, 0, 0], [0] * 5],
    }
    assert [x.dtype for x in batch.values()] == [np.int32] * 4 + [np.float32]


@quick
@given(DOCUMENTS, st.integers(1, 40), st.integers(-(2**70), 2**70), st.integers(0, 2**40))
def test_an_epoch_and_an_evaluation_have_every_token_once(documents, seq_len, seed, epoch):
    dataset = prepare(documents)
    stream = [END, *(token for text in documents for token in (*text.encode(), END))]
    assert targets(dataset) == stream[1:]
    assert dataset.counts("train", 8).bytes == len("".join(documents).encode())

    rows = -(-(len(stream) - 1) // seq_len)
    assert dataset.epochs(3 * rows, seq_len) == 3
    batch = dataset.train_batch(range(epoch * rows, (epoch + 1) * rows), seq_len, seed)
    real = batch["weights"] > 0
    assert real[:, 0].all()
    pairs = zip(batch["tokens"][real].tolist(), batch["targets"][real].tolist(), strict=True)
    assert Counter(pairs) == Counter(itertools.pairwise(stream))


def test_a_row_is_the_same_in_any_range():
    dataset = prepare(["the quick brown fox", "jumps"])
    whole, part = (dataset.train_batch(r, 4, 1) for r in (range(30), range(5, 30, 3)))
    for name in whole:
        np.testing.assert_array_equal(whole[name][5::3], part[name])


def test_epochs_and_seeds_change_the_order_and_the_cut_points():
    dataset = prepare([bytes(range(1, 128)).decode()])
    firsts = dataset.train_batch(range(16 * 6), 8, 0)["tokens"][:, 0].reshape(6, 16) % END
    assert len({epoch[0] % 8 for epoch in firsts}) > 2
    assert len({tuple((epoch - epoch[0]) % 128) for epoch in firsts}) == 6
    assert (dataset.train_batch(range(16), 8, 1)["tokens"][:, 0] != firsts[0]).any()


def test_the_order_and_the_fingerprint_are_pinned_so_that_old_runs_resume():
    dataset = prepare(["abcdefghijklmnopqrstuvwxyz"])
    assert dataset.fingerprint()["train"] == "741d15f474045f27 (1 document, 26 bytes)"
    firsts = dataset.train_batch(range(8), 4, 0)["tokens"][:, 0]
    assert firsts.tolist() == [108, 112, 120, 100, 116, 104, 256, 108]


def test_the_fingerprint_follows_documents_and_not_pieces():
    assert prepare([["a", "", "b"]]).fingerprint() == prepare(["ab"]).fingerprint()
    assert prepare(["a", "bc"]).fingerprint() != prepare(["ab", "c"]).fingerprint()


def test_a_long_document_gets_the_tokens_of_its_whole_text(cache):
    text = "".join(f"if x{i % 7}:\n{' ' * (i % 9)}return {i % 13}\n" for i in range(900))
    dataset = prepare([[text[i : i + 1000] for i in range(0, len(text), 1000)]], SUBWORDS)
    assert targets(dataset) == [*dataset.tokenizer.encode(text), dataset.tokenizer.end_id]


def test_the_vocabulary_shrinks_with_a_notice_each_time(cache, caplog):
    caplog.set_level("INFO", "moe_transformer")
    sizes = [prepare(["a small corpus"], SUBWORDS).tokenizer.vocab_size for _ in range(2)]
    assert caplog.text.count(f"shrinks to {sizes[0]}.") == 2
    assert caplog.text.count("Learning") == 1


def test_the_sample_is_bounded_and_reaches_the_end(cache, monkeypatch):
    monkeypatch.setattr("moe_transformer.data.text.corpus.SAMPLE_BYTES", 100)
    tokenizer = prepare([f"{chr(0x4E00 + i)} " for i in range(250)], SUBWORDS).tokenizer
    learned = [i for i in range(250) if len(tokenizer.encode(chr(0x4E00 + i))) == 1]
    assert 20 <= len(learned) <= 30
    assert learned[-1] > 230


def test_a_given_tokenizer_is_used_and_only_the_split_in_use_is_tokenised(cache):
    tokenizer = prepare(["x"]).tokenizer
    dataset = prepare(["hi"], SUBWORDS, tokenizer)
    assert dataset.fingerprint() and not list(cache.iterdir())
    assert targets(dataset, "validation") == [*b"hi", END]
    with pytest.raises(UserError, match=r"no test split\. It has: train, validation"):
        dataset.eval_batches("test", 1, 1)


def test_the_cache_follows_the_text_and_the_tokenizer(cache):
    assert targets(prepare(["one"])) == [*b"one", END]
    assert targets(prepare(["two"])) == [*b"two", END]
    assert len(targets(prepare(["two"], SUBWORDS))) == 2


def test_text_that_changes_while_it_is_read_is_not_cached(cache):
    versions = iter([["one"], ["two"]])
    with pytest.raises(UserError, match="changed between two readings"):
        targets(prepare(lambda: next(versions)))
    assert targets(prepare(["one"])) == [*b"one", END]


def test_a_half_written_entry_is_made_again(cache, caplog):
    targets(prepare(["x" * 99]))
    (entry,) = cache.glob("shards/*.tokens")
    entry.write_bytes(entry.read_bytes()[:100])
    entry.with_suffix(".killed.partial").write_bytes(b"junk")
    assert targets(prepare(["x" * 99])) == [*b"x" * 99, END]
    assert "incomplete" in caplog.text
    assert not list(cache.rglob("*.partial"))


def test_concurrent_writers_agree(cache):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(targets, [prepare(["ab"] * 200) for _ in range(4)]))
    assert results == [[*b"ab", END] * 200] * 4


def test_an_unusable_cache_names_the_variable(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("MOE_CACHE_DIR", str(cache / "file"))
    with pytest.raises(UserError, match="Set MOE_CACHE_DIR"):
        targets(prepare(["x"]))


def test_memory_does_not_follow_a_document(cache):
    dataset = prepare(lambda: [("x" * 50_000 for _ in range(160))])
    tracemalloc.start()
    try:
        assert dataset.epochs(8_000_001, 1) == 1
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([""], "train split of Own is empty"),
        (["a", "\udc80"], "document 2 of the train split of Own has a lone surrogate"),
        ([b"a"], "type bytes"),
        ([{"text": "a"}], "type dict"),
        ("abc", "one string"),
    ],
)
def test_bad_documents_are_refused(documents, message):
    with pytest.raises(UserError, match=message):
        prepare(documents).fingerprint()
