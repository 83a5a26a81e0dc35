"""A pretrained MoE against transformers. `scripts/test --peers` runs it, and downloads 2.7 GB."""

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.data import ChatTemplate
from moe_transformer.interop.files import Repository

transformers = pytest.importorskip("transformers", reason="scripts/test --peers runs this")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PAIRS = (
    ("The capital of France is", " Paris, on the Seine."),
    ("def add(a, b):\n", "    return a + b"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    moe.import_hf(GRANITE, folder := tmp_path_factory.mktemp("granite") / "run")
    return moe.load(folder, mesh="data=1")


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype="float32"
    ).requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(GRANITE)


def their_scores(model, tokenizer):
    import torch

    for prompt, answer in PAIRS:
        first, rest = (tokenizer(text).input_ids for text in (prompt, answer))
        log_probs = model(torch.tensor([first + rest])).logits[0, len(first) - 1 :].log_softmax(-1)
        yield float(log_probs[range(len(rest)), rest].sum())


def test_scores(run, model, tokenizer):
    found = [score.log_prob for score in moe.score(run, PAIRS)]
    np.testing.assert_allclose(found, [*their_scores(model, tokenizer)], atol=1e-3)


def test_scores_in_8_bits(run, model, tokenizer, tmp_path):
    moe.quantize(run.directory, tmp_path / "8", bits=8)
    found = [score.log_prob for score in moe.score(moe.load(tmp_path / "8", mesh="data=1"), PAIRS)]
    np.testing.assert_allclose(found, [*their_scores(model, tokenizer)], atol=0.3)


def test_greedy_text(run, model, tokenizer):
    for prompt, _ in PAIRS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        new = model.generate(ids, do_sample=False, max_new_tokens=16)[0, ids.shape[1] :]
        wanted = tokenizer.decode(new, skip_special_tokens=True)
        assert moe.generate(run, [prompt], temperature=0, max_new_tokens=16) == [wanted]


def test_the_chat_template_with_tools(run, tokenizer):
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Is it raining in Zürich?"},
        {"role": "assistant", "content": '<|tool_call|>[{"name": "weather"}]'},
        {"role": "tool", "content": "Rain, 9 °C"},
    ]
    wanted = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    assert "weather" in tokenizer.decode(wanted["input_ids"][:60])
    template = ChatTemplate(run.tokenizer)
    text = template.render(messages, tools=tools, add_generation_prompt=True)
    assert template.encode(text).tolist() == wanted["input_ids"]


def test_a_round_trip_changes_no_bit(run, tmp_path):
    moe.export_hf(run.directory, tmp_path / "out")
    ours, theirs = (Repository(source).tensors() for source in (tmp_path / "out", GRANITE))
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype
        assert np.array_equal(tensor.read().view("u2"), theirs[name].read().view("u2")), name
