"""`moe prepare`, and the files of tokens that it and other tools write."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import moe_transformer as moe
from moe_transformer import Experiment, UserError, register
from moe_transformer.data import Tokenizer
from moe_transformer.data.preparing import groups as shard_writing
from moe_transformer.data.text import encoding
from moe_transformer.data.tokenizers.published import published_tokenizer
from tests.problems.files import write
from tests.problems.foreign.make import DOCUMENTS
from tests.tiny import curve, tiny

FOREIGN, MODELS = Path(__file__).with_name("foreign"), Path(__file__).parents[1] / "interop/models"
OURS, OTHER = f"hf:{MODELS / 'olmoe'}", f"hf:{MODELS / 'llama'}"
CONFIG = Experiment({"data.tokenizer": OURS})


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.fixture
def raw(tmp_path, monkeypatch):
    """Its shards are small, and one document spells the end token."""
    monkeypatch.setattr(shard_writing, "SHARD_TOKENS", 100)
    monkeypatch.setattr(encoding, "_JOB_CHARACTERS", 64)
    files = {"train-0.jsonl": [*DOCUMENTS[:20], "a </s> b"], "train-1.jsonl": DOCUMENTS[20:35]}
    files["valid.jsonl"] = DOCUMENTS[35:]
    return write(tmp_path / "raw", {name: lines(texts) for name, texts in files.items()})


def dataset(name, path, tokenizer=OURS):
    return register.problem[name](Experiment({"data.tokenizer": tokenizer}), path).prepare()


def all_targets(data):
    batches = (b for split in ("train", "validation") for b in data.eval_batches(split, 4, 16))
    return np.concatenate([batch["targets"][batch["weights"] > 0] for batch in batches]).tolist()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.*") if file.is_file()}


def library_ids(texts):
    coder = tokenizers.Tokenizer.from_file(str(MODELS / "olmoe/tokenizer.json"))
    return [[*coder.encode(text, add_special_tokens=False).ids, 2] for text in texts]


def test_shards_hold_the_librarys_ids_and_give_the_raw_texts_batches(raw, tmp_path):
    manifest = moe.prepare(raw, out := tmp_path / "out", config=CONFIG)
    found = []
    for shard in (shard for shard in manifest["shards"] if "-00000-" not in shard["file"]):
        data = (out / shard["file"]).read_bytes()
        assert hashlib.sha256(data).hexdigest() == shard["sha256"]
        ends = np.fromfile((out / shard["file"]).with_suffix(".ends"), "<u8")
        found += [ids.tolist() for ids in np.split(np.frombuffer(data, "<u2"), ends)[:-1]]
    assert found == library_ids(DOCUMENTS[20:]) and len(manifest["shards"]) > 5
    assert manifest["documents"] == {"train": 36, "validation": 5}
    ours, right = dataset("tokens", out, "sentencepiece"), dataset("text_file", raw)
    np.testing.assert_equal(*(data.train_batch(range(300), 16, 1) for data in (ours, right)))
    assert ours.counts("train", 16) == right.counts("train", 16)


def test_the_bytes_are_the_same_for_any_workers_shares_and_kills(raw, tmp_path, monkeypatch):
    moe.prepare(raw, tmp_path / "a", config=CONFIG, workers=1)
    assert moe.prepare(raw, tmp_path / "b", config=CONFIG, workers=3, shard="1/2") is None
    with pytest.raises(UserError, match="has not finished"):
        dataset("tokens", tmp_path / "b")

    write_atomically, written = shard_writing.write_atomically, []

    def dies(path, chunks):
        written.append(path)
        write_atomically(path, chunks)
        if len(written) == 10:  # In the third shard, between two of its files.
            raise KeyboardInterrupt

    monkeypatch.setattr(shard_writing, "write_atomically", dies)
    with pytest.raises(KeyboardInterrupt):
        moe.prepare(raw, tmp_path / "b", config=CONFIG, shard="0/2")
    assert moe.prepare(raw, tmp_path / "b", config=CONFIG, workers=2, shard="0/2")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert written.count(tmp_path / "b" / "train-00000-000.tokens") == 1


@pytest.mark.slow
def test_several_processes_write_the_same_bytes(tmp_path):
    raw = write(tmp_path / "raw", {f"{n}.jsonl": lines(DOCUMENTS[n:]) for n in range(3)})
    for workers in (1, 8):
        moe.prepare(raw, tmp_path / str(workers), config=CONFIG, workers=workers)
    assert contents(tmp_path / "1") == contents(tmp_path / "8") != {}


def test_a_mended_file_goes_on_but_other_data_or_settings_are_refused(raw, tmp_path):
    good, out = (raw / "valid.jsonl").read_text(), tmp_path / "out"
    write(raw, {"valid.jsonl": "{oops"})
    with pytest.raises(UserError, match="not valid JSON"):
        moe.prepare(raw, out, config=CONFIG)
    assert moe.prepare(write(raw, {"valid.jsonl": good}), out, config=CONFIG)
    with pytest.raises(UserError, match=r"data\.tokenizer was hf:"):
        moe.prepare(raw, out)
    with pytest.raises(
        UserError, match=r"train-1\.jsonl now gives other tokens than .*train-00001-\*"
    ):
        moe.prepare(write(raw, {"train-1.jsonl": good}), out, config=CONFIG)
    with pytest.raises(UserError, match="not from `moe prepare`"):
        moe.prepare(raw, raw)
    with pytest.raises(UserError, match="I from 0 to N - 1"):
        moe.prepare(raw, out, shard="4/4")


def test_a_missing_or_damaged_shard_is_named_and_made_again(raw, tmp_path):
    moe.prepare(raw, out := tmp_path / "out", config=CONFIG)
    whole, shard = contents(out), out / "train-00001-001.tokens"
    shard.write_bytes(whole[shard.name][::-1])
    with pytest.raises(UserError, match=f"{shard.name} is damaged"):
        all_targets(dataset("tokens", out))
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        dataset("tokens", out)
    moe.prepare(raw, out, config=CONFIG)
    assert contents(out) == whole
    with pytest.raises(UserError, match=r"was tokenised by hf:.*olmoe.* is hf:.*llama"):
        all_targets(dataset("tokens", out, OTHER))


def test_a_run_takes_its_shards_tokenizer_and_resumes(raw, tmp_path):
    moe.prepare(raw, out := tmp_path / "out", config=CONFIG)
    config = tiny({"train.steps": 4, "train.eval_batches": 1, "train.batch_size": 2})
    for steps in (2, 4):
        run = moe.train(
            config, tmp_path / "a", problem="tokens", data=out, steps=steps, mesh="data=1"
        )
    assert run.config.data.tokenizer == OURS
    assert Tokenizer.load(tmp_path / "a/tokenizer").model == published_tokenizer(OURS).model
    moe.train(run.config, tmp_path / "b", problem="text_file", data=raw, mesh="data=1")
    last, scores = curve(tmp_path / "a")[-1], moe.evaluate(run)
    assert last == curve(tmp_path / "b")[-1] and last["eval/tokens"] == 32 < scores["tokens"]


@pytest.mark.parametrize(
    "data", ["datatrove", "megatron/narrow_text_document", "megatron/wide_text_document.bin"]
)
def test_other_tools_files_are_read_in_place(data):
    ids = [token for document in library_ids(DOCUMENTS) for token in document]
    assert all_targets(dataset("tokens", FOREIGN / data)) == ids


def test_nanogpts_characters_become_the_tokenizer():
    data = dataset("tokens", FOREIGN / "nanogpt", "bytes")
    assert data.tokenizer.decode(all_targets(data)) == (text := "".join(DOCUMENTS))
    assert data.tokenizer.encode(text).tolist() == all_targets(data)
    assert data.counts("validation", 8).bytes == len(text[len(text) * 9 // 10 :].encode())


@pytest.mark.parametrize(
    ("data", "tokenizer", "changes", "message"),
    [
        ("datatrove", OTHER, {}, "was tokenised by .*olmoe"),
        ("datatrove", "sentencepiece", {}, "data.tokenizer=hf:.*olmoe"),
        ("datatrove", OURS, {"00001_unshuffled.ds": None}, "00001_unshuffled.ds is missing"),
        ("datatrove", OURS, {"00001_unshuffled.ds": b"ab"}, "has 2 bytes"),
        ("megatron", "bytes", {}, "end in the id 2, and the end token of bytes is 256"),
        ("megatron", OURS, {"wide_text_document.bin": None}, "wide_text_document.bin is missing"),
        ("megatron", OURS, {"wide_text_document.idx": b"MMID"}, "not a whole Megatron index"),
        ("nanogpt", "bytes", {"val.bin": b"\1\0\1\1\7\7"}, "val.bin has the id 257 at token 1"),
        ("nanogpt", "bytes", {"val.bin": b"abc"}, "has 3 bytes"),
        ("nanogpt", "bytes", {"meta.pkl": pickle.dumps(print)}, "it holds code"),
    ],
)
def test_a_fault_in_them_is_refused_by_name(tmp_path, data, tokenizer, changes, message):
    folder = shutil.copytree(FOREIGN / data, tmp_path / data)
    for name, content in changes.items():
        (folder / name).write_bytes(content) if content else (folder / name).unlink()
    with pytest.raises(UserError, match=message):
        all_targets(dataset("tokens", folder, tokenizer))
