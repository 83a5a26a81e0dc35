"""Chats against transformers, `datasets` and real templates. `scripts/test --peers` runs these."""

import importlib.metadata
import json
import re

import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.data import ChatTemplate
from moe_transformer.data.tokenizers.published import published_tokenizer
from tests.interop.test_tokenizers import DECLARING, saved
from tests.problems.chats import (
    ANSWER,
    GO,
    RESULT,
    TOOLS,
    byte_backend,
    byte_tokenizer,
    calling,
    spelled,
)
from tests.problems.test_chat import CLOSED, SPECIAL, dataset, seen_and_learned, tool_row

transformers = pytest.importorskip("transformers", reason="scripts/test --peers runs this")

IM_END, DEEPSEEK = "<|im_end|>", "<\uff5cend▁of▁sentence\uff5c>"
# By its name in TRL: the token after an earlier reply, the last reply, and a turn of calls.
ENDS = {
    "llama3": ("<|eot_id|>", "<|eot_id|>", None),
    "llama3_1": ("<|eot_id|>",) * 3,
    "llama3_2": ("<|eot_id|>",) * 3,
    "tinyllama": ("</s>", "</s>", None),
    "smollm2": (IM_END, IM_END, None),
    "mistral": ("</s>", "</s>", None),
    "mistral_7b_v0_3": ("</s>",) * 3,
    "mistral_nemo": ("</s>",) * 3,
    "olmo3_instruct": (IM_END, "</s>", IM_END),
    "qwen2": (IM_END, IM_END, None),
    "qwen2_5": (IM_END,) * 3,
    "qwen3": (IM_END,) * 3,
    "qwen3_coder": (IM_END,) * 3,
    "qwen3_instruct_2507": (IM_END,) * 3,
    "qwen3_thinking_2507": (IM_END,) * 3,
    "deepseekv3": (DEEPSEEK,) * 3,
    "deepseekv3_v5": (DEEPSEEK,) * 3,
    "glm4moe": ("<|user|>", "</s>", "<|observation|>"),
    "glm4_7": ("<|user|>", "</s>", "<|observation|>"),
    "gptoss": ("<|end|>", "<|return|>", "<|call|>"),
}


def tokenizers_with(name, folder):
    """Returns ours and transformers', for bytes and the tokens that a real template spells."""
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    source = path.read_text("utf-8")
    tokens = re.findall(r"<[|\uff5c][^<>\s]+[|\uff5c]>|</?(?:think|tool_call)>|\[/?INST]", source)
    settings = {"chat_template": source, "bos_token": "<s>", "eos_token": "</s>"}
    saved(folder, byte_backend(["</s>", "<s>", *tokens]), tokenizer_config=settings)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return published_tokenizer(f"hf:{folder}"), theirs


def learned_turns(tokenizer, ids, mask):
    parts = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(mask)) + 1)
    return [spelled(tokenizer, ids[part]) for part in parts if mask[part[0]]]


@pytest.mark.parametrize("name", ENDS)
def test_replies_under_a_real_template(tmp_path, name):
    ours, theirs = tokenizers_with(name, tmp_path)
    template, (earlier_end, last_end, _) = ChatTemplate(ours), ENDS[name]
    messages = [GO, ANSWER, GO, ANSWER | {"content": "Bad.", "weight": 0}, GO, ANSWER]
    ids, mask = template.with_mask(messages)
    wanted = theirs.apply_chat_template(messages, return_dict=False)
    assert ids.tolist() == wanted + [256] * name.startswith("glm")
    first, last = learned_turns(ours, ids, mask)
    assert first.endswith(f"No rain.{earlier_end}") and last.endswith(f"No rain.{last_end}")
    assert not re.search("go|Bad|assistant|Assistant|INST", first + last)
    stops = {spelled(ours, [i]) for i in template.turn_end_ids()}
    assert stops == {"</s>", *ENDS[name]} - {None, "<|end|>"}
    unfinished = [GO, ANSWER | {"content": "It is "}]
    wanted = theirs.apply_chat_template(unfinished, tokenize=False, continue_final_message=True)
    assert template.render_unfinished(unfinished) == wanted


@pytest.mark.parametrize("name", ENDS)
def test_tool_calls_under_a_real_template(tmp_path, name):
    ours, theirs = tokenizers_with(name, tmp_path)
    template, (_, last_end, call_end) = ChatTemplate(ours), ENDS[name]
    is_deepseek, arguments = name.startswith("deepseek"), {"city": "Oslo"}
    tools = None if is_deepseek else TOOLS

    def chat(arguments):
        return [GO, calling(arguments, thinking="Look."), RESULT, ANSWER | {"thinking": "So."}]

    if not call_end:
        with pytest.raises(moe.UserError, match=r"the chat template (leaves out|fails)"):
            template.with_mask(chat(arguments), tools)
        return
    ids, mask = template.with_mask(chat(arguments), tools)
    np.testing.assert_array_equal(
        (ids, mask), template.with_mask(chat(json.dumps(arguments)), tools)
    )
    as_read = chat(json.dumps(arguments) if is_deepseek else arguments)
    wanted = theirs.apply_chat_template(as_read, tools, return_dict=False)
    assert ids.tolist() == wanted + [256] * name.startswith("glm")
    call, answer = learned_turns(ours, ids, mask)
    assert "weather" in call and "Oslo" in call and call.endswith(call_end)
    assert answer.endswith(f"No rain.{last_end}") and "dry" not in call + answer
    assert ("So." in answer) == ("So." in theirs.decode(wanted))
    (alone,) = learned_turns(ours, *template.with_mask(chat(arguments)[:2], tools))
    assert alone.endswith("</s>" if name.startswith("olmo") else call_end)


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_mistrals_loss_of_the_system_message_is_refused(tmp_path, name):
    ours, theirs = tokenizers_with(name, tmp_path)
    messages = [{"role": "system", "content": "Be brief."}, GO, ANSWER]
    assert "Be brief." not in theirs.apply_chat_template(messages, tokenize=False)
    with pytest.raises(moe.UserError, match=r"leaves out the text of message 1 \(system\)"):
        ChatTemplate(ours).with_mask(messages)


def test_granite_has_the_ids_of_transformers_and_no_place_for_calls():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    template = ChatTemplate(published_tokenizer(f"hf:{name}"))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    ids, mask = template.with_mask([GO, ANSWER], TOOLS)
    assert ids.tolist() == theirs.apply_chat_template([GO, ANSWER], TOOLS, return_dict=False)
    assert theirs.decode(ids[mask]) == "No rain.<|end_of_text|>"
    with pytest.raises(moe.UserError, match="leaves out tool call 1"):
        template.with_mask([GO, calling({})], TOOLS)


@pytest.mark.parametrize("files", DECLARING.values(), ids=DECLARING)
def test_declared_tokens_have_the_ids_of_transformers(tmp_path, files):
    ours, text = published_tokenizer(f"hf:{saved(tmp_path, **files)}"), "x <b> y<end> <a>z"
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert ours.encode(text).tolist() == theirs.encode(text)
    assert ChatTemplate(ours).decode(ours.encode(text)) == theirs.decode(
        theirs.encode(text), skip_special_tokens=True
    )


@pytest.mark.parametrize("on_mixed_types", [None, "use_json"])
def test_every_file_that_datasets_writes_gives_the_tokens_of_its_rows(tmp_path, on_mixed_types):
    import datasets

    rows = [tool_row({"city": "é/x", "days": 2}), tool_row({"days": 0.5, "zone": {"utc": 1}})]
    tokenizer = byte_tokenizer(CLOSED, SPECIAL)
    wanted = seen_and_learned(dataset(tmp_path / "own/test.jsonl", rows, tokenizer))
    table = datasets.Dataset.from_list(rows, on_mixed_types=on_mixed_types)
    for name in ("lines", "parquet"):
        (tmp_path / name).mkdir()
    table.to_json(tmp_path / "lines/test.jsonl")
    table.to_parquet(tmp_path / "parquet/test.parquet")
    datasets.DatasetDict(test=table).save_to_disk(tmp_path / "arrow")
    for name in ("lines", "parquet", "arrow"):
        data = moe.register.problem["chat"](moe.Experiment(), tmp_path / name).prepare(tokenizer)
        assert seen_and_learned(data) == wanted, name
