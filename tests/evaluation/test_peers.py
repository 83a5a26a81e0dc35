"""Against transformers, on a published model. `scripts/test --peers` runs these."""

import json

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.data import ChatTemplate
from moe_transformer.data.published import published_tokenizer
from tests.interop import stored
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
