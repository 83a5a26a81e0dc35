"""Against transformers, on a published model. `scripts/test --peers` runs these."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.data import ChatTemplate
from moe_transformer.data.tokenizers.published import published_tokenizer
from tests.decoding.scripted import SPECIAL, TEMPLATE, with_spaces_in_tokens
from tests.interop import stored
from tests.problems.chats import GO, byte_tokenizer
from tests.problems.test_chat import MESSAGES

transformers = pytest.importorskip("transformers", reason="scripts/test --peers runs this")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[1:]])
def test_a_chat_has_the_ids_of_transformers(messages):
    theirs = transformers.AutoTokenizer.from_pretrained(NAME)
    ids, mask = ChatTemplate(published_tokenizer(f"hf:{NAME}")).with_mask(messages)
    assert ids.tolist() == theirs.apply_chat_template(messages, return_dict=False)
    assert theirs.decode(ids[mask]) == "Héllo <|im_end|>Hi<|im_end|>"


def test_an_export_with_its_adapters_merged_gives_our_loss_on_a_chat(imported, tmp_path):
    import torch

    for split in ("train", "validation"):
        (tmp_path / f"{split}.jsonl").write_text(
            json.dumps({"prompt": "the cat", "completion": "sat on"})
        )
    settings = {"lora.rank": 2, "train": {"steps": 3, "batch_size": 1, "learning_rate": 0.05}}
    moe.fork(imported("qwen3_moe"), tmp_path / ".run", settings=settings)
    config = moe.load(tmp_path / ".run", mesh="data=1").config
    run = moe.train(config, tmp_path / ".run", problem="chat", data=tmp_path, mesh="data=1")
    moe.export_hf(run, out := tmp_path / ".out")
    messages = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat on"}]
    ids = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(
        messages, return_dict=False
    )
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(out)(torch.tensor([ids])).logits[
            0
        ]
    np.testing.assert_allclose(stored.logits(run, np.array(ids)), logits, atol=1e-4)
    mask = ChatTemplate(run.tokenizer).with_mask(messages)[1][1:]
    nats = -logits.log_softmax(-1).numpy()[range(len(ids) - 1), ids[1:]][mask].mean()
    assert moe.evaluate(run)["loss"] == pytest.approx(nats, abs=1e-4)


@pytest.mark.parametrize("name", ["openai-community/gpt2", NAME])
def test_a_published_tokenizer_keeps_its_ids_in_an_export_of_another_family(tmp_path, name):
    settings = {"moe.router": "top_k", "attention.qk_norm": True}
    stored.native_run(tmp_path / "run", settings, ours := published_tokenizer(f"hf:{name}"))
    moe.export_hf(tmp_path / "run", tmp_path / "out")
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "In\n\n  2024 it's"
    assert theirs.encode(text) == ours.encode(text).tolist()
    assert theirs.eos_token_id == ours.end_id


@pytest.mark.parametrize(
    "tokenizer",
    [
        lambda source: byte_tokenizer(source.replace(": {{", ":{{"), SPECIAL, eos_token="<eos>"),
        with_spaces_in_tokens,
    ],
    ids=["bytes", "spaces in tokens"],
)
def test_the_adapter_writes_what_the_harnesss_back_end_does_with_the_export(tmp_path, tokenizer):
    from lm_eval.models.huggingface import HFLM

    from moe_transformer.evaluation.harness import HarnessModel

    refusing = "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE
    settings = {"moe.router": "top_k", "train.seq_len": 48, "model.tie_embeddings": False}
    stored.native_run(tmp_path / "run", settings, tokenizer(refusing))
    moe.export_hf(tmp_path / "run", tmp_path / "out")
    ours = HarnessModel(tmp_path / "run", mesh="data=1")
    theirs = HFLM(str(tmp_path / "out"), device="cpu", dtype="float32")
    rng, requests = np.random.default_rng(0), []
    letters = [*"abcdefghijklmnopqrstuvwxyz "]
    for length in range(1, 60, 2):  # The longer ones do not fit.
        request = GO | {"content": "".join(rng.choice(letters, length))}
        history = [{"role": "system", "content": "be brief"}, request]
        context = ours.apply_chat_template(history)
        assert context == theirs.apply_chat_template(history)
        until = [*rng.choice(letters[:-1], 2), "<sep>"]
        requests.append(SimpleNamespace(args=(context, {"until": until, "max_gen_toks": 12})))
    wanted = theirs.generate_until(requests)
    assert ours.generate_until(requests) == wanted and len({*map(len, wanted)}) > 2
