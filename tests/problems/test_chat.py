import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import moe_transformer as moe
from moe_transformer.data import ChatTemplate
from moe_transformer.data.hugging_face import HuggingFaceTokenizer
from moe_transformer.data.tokenizer import ByteTokenizer
from moe_transformer.interop.vocabularies import as_hugging_face

TURNS = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Héllo "),
    ("user", "Hi"),
    ("assistant", "Hi"),
]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
END = "<|endoftext|>"
TEMPLATES = {
    "turns": "{% for m in messages %}<{{ m.role }}>\n{% generation %}{{ m.content }}"
    "{% endgeneration %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}",
    # It moves the system message to the last request, and trims.
    "moving": "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.revindex < 3 %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}]{% else %}{{ m.content | trim }}"
    "{{ eos_token }}{% endif %}{% endfor %}",
    "open": "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}",
    # As Qwen3's, it shows the last reply in another way.
    "tools": "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}~"
    "{% endif %}{{ m.content }}{{ m.tool_calls or '' }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}",
}


def with_template(source):
    plain = as_hugging_face(ByteTokenizer())
    files = plain.files | {"chat_template.jinja": source}
    return HuggingFaceTokenizer(HuggingFaceTokenizer.pack(files, 257, [256]))


def learned(ids, mask):
    return b"".join(bytes([i]) if i < 256 else b"$" for i in ids[mask].tolist()).decode()


@pytest.mark.parametrize(
    ("tokenizer", "wanted"),
    [
        (ByteTokenizer, "Héllo $Hi$"),
        (lambda: as_hugging_face(ByteTokenizer()), "Héllo $Hi$"),
        (lambda: with_template(TEMPLATES["turns"]), "Héllo $Hi$"),
        (lambda: with_template(TEMPLATES["moving"]), "Héllo$Hi$"),
        (lambda: with_template(TEMPLATES["open"]), "Héllo Hi$"),
    ],
)
def test_the_loss_falls_on_the_replies_and_their_ends(tokenizer, wanted):
    template = ChatTemplate(tokenizer())
    assert learned(*template.with_mask(MESSAGES)) == wanted
    assert template.turn_end_ids() == (256,)


def test_a_tool_call_is_learned_though_later_turns_change_how_it_is_shown():
    call = {"role": "assistant", "content": "", "tool_calls": [7]}
    messages = [MESSAGES[1], call, {"role": "tool", "content": "8"}, MESSAGES[4]]
    template = ChatTemplate(with_template(TEMPLATES["tools"]))
    assert learned(*template.with_mask(messages)) == "[7]$~Hi$"
    assert template.between_special(f"a{END}b{END}") == ["a", "b"]


def test_the_plain_template_is_the_same_after_an_export():
    ours, theirs = (
        ChatTemplate(t).with_mask(MESSAGES)
        for t in (ByteTokenizer(), as_hugging_face(ByteTokenizer()))
    )
    np.testing.assert_array_equal(ours, theirs)


def test_a_template_runs_in_the_sandbox():
    for source in (
        "{{ messages.append(1) }}",
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception('no') }}",
        "{%",
    ):
        with pytest.raises(moe.UserError, match="the chat template fails"):
            ChatTemplate(with_template(source)).render(MESSAGES)


def dataset(path, rows, tokenizer=None):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return moe.register.problem["chat"](moe.Experiment(), path.parent).prepare(
        tokenizer or ByteTokenizer()
    )


def test_every_form_gives_the_same_packed_batch_and_long_ones_are_counted(tmp_path):
    pairs = [("Hi", "Yes"), ("Two", "No"), ("Long" * 30, "Cut")]
    forms = {
        "messages": lambda a, b: {
            "messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
        },
        "sharegpt": lambda a, b: {
            "conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]
        },
        "pairs": lambda a, b: {"prompt": a, "completion": b, "id": 7},
    }
    for name, form in forms.items():
        for suffix in ("jsonl", "parquet"):
            data = dataset(
                tmp_path / f"{name}{suffix}" / f"test.{suffix}", [form(*p) for p in pairs]
            )
            (batch,) = data.eval_batches("test", 1, 64)
            assert learned(batch["targets"][0], batch["weights"][0] > 0) == "Yes$No$"
            assert batch["segments"].max() == 2 and data.counts("test", 64).overlong == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "robot", "content": "a"}]}, 'message 1 has the role "robot"'),
        ({"messages": [MESSAGES[1], {"role": "assistant"}]}, "message 2 has null"),
        ({"messages": MESSAGES[:2]}, "no reply"),
        ({"messages": "Hi"}, "must be a list"),
        ({"messages": ["Hi"]}, "must be an object"),
        ({"text": "Hi"}, "Its fields are: text"),
        ({"prompt": "\ud800", "completion": "a"}, "lone surrogate"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, row, cause):
    with pytest.raises(moe.UserError, match=f"train.jsonl, line 2.*{cause}"):
        dataset(tmp_path / "train.jsonl", [{"messages": MESSAGES}, row])


def test_a_row_that_the_template_refuses_is_named_by_its_line(tmp_path):
    source = "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATES["turns"]
    rows = [{"messages": MESSAGES[1:]}, {"messages": MESSAGES}]
    with pytest.raises(moe.UserError, match=r"test.jsonl, line 2: the chat template fails"):
        dataset(tmp_path / "test.jsonl", rows, with_template(source)).counts("test", 64)
