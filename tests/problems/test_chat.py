import datetime
import json

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import moe_transformer as moe
from moe_transformer.data import ChatTemplate
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer
from moe_transformer.interop.vocabularies import as_hugging_face
from tests.problems.chats import (
    ANSWER,
    GO,
    RESULT,
    TOOLS,
    byte_tokenizer,
    calling,
    learned_text,
    spelled,
)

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
    "{% endif %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
    "{{ eos_token }}{% endfor %}"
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
    messages = [MESSAGES[1], calling({}), {"role": "tool", "content": "8"}, MESSAGES[4]]
    template = ChatTemplate(with_template(TEMPLATES["tools"]))
    assert learned(*template.with_mask(messages)) == "weather$~Hi$"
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
        ({"messages": [GO, ANSWER | {"weight": 0.5}]}, 'message 2 has the "weight" 0.5'),
        ({"messages": [GO, ANSWER | {"weight": "0"}]}, 'message 2 has the "weight" "0"'),
        ({"messages": [GO, ANSWER | {"weight": 0}]}, "on every reply"),
        ({"messages": [GO, calling('{"city": ')]}, 'message 2: "arguments" is not JSON'),
        ({"messages": [GO, calling("[1]")]}, "not an object"),
        ({"messages": [GO, ANSWER | {"tool_calls": [7]}]}, 'a tool call with no "name"'),
        ({"messages": [GO, calling({}, name="")]}, 'a tool call with no "name"'),
        ({"messages": [GO, ANSWER], "tools": "{"}, '"tools" is not JSON'),
        ({"messages": MESSAGES, "system": "Be long."}, "another system message"),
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


SPECIAL = "<end>", "<eot>", "<call>", "<user>", "<tool>", "<assistant>", "<f>", "</f>"
PROMPT = "{{ '<assistant>' if add_generation_prompt }}"


def turns(after_reply, after_calls, arguments="c.function.arguments | tojson"):
    """A template that shows tools and calls, and puts these after the assistant's turns."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% for c in m.tool_calls %}<f>{{ c.function.name }}{{ " + arguments + " }}</f>{% endfor %}"
        "{% if m.tool_calls %}" + after_calls + "{% elif m.role == 'assistant' %}" + after_reply
    ) + ("{% endif %}{% endfor %}" + PROMPT)


CLOSED = turns("<eot>", "<eot>")
CALL = '<f>weather{"city": "x"}</f>'


@pytest.mark.parametrize(
    ("template", "after_call", "after_reply", "at_last"),
    [
        (CLOSED, "<eot>", "<eot>", "<eot>"),
        (turns("<eot>\n", "<call>\n"), "<call>", "<eot>", "<eot>"),
        (turns("{{ '<end>' if loop.last else '<eot>' }}", "<eot>"), "<eot>", "<eot>", "<end>"),
        (turns("<eot>", "<eot>{{ '<end>' if loop.last }}"), "<eot>", "<eot>", "<eot>"),
        (turns("", ""), "<tool>", "<user>", "<end>"),  # The next role's token ends a turn.
    ],
    ids=["closed", "own token for calls", "another at last", "more at last", "open"],
)
def test_each_turn_is_learned_up_to_a_token_at_which_decoding_stops(
    template, after_call, after_reply, at_last
):
    tokenizer, call = byte_tokenizer(template, SPECIAL), calling({"city": "x"})
    wanted = f"{CALL}{after_call}No rain.{after_reply}No rain.{at_last}"
    assert learned_text(tokenizer, [GO, call, RESULT, ANSWER, GO, ANSWER]) == wanted
    assert learned_text(tokenizer, [GO, call]).startswith(CALL + after_call)
    ends = {spelled(tokenizer, [i]) for i in ChatTemplate(tokenizer).turn_end_ids()}
    assert ends == {"<end>", after_call, after_reply}


def test_thinking_is_learned_where_it_is_shown_and_its_end_stops_nothing():
    """As in gpt-oss's template, thinking is dropped once an answer follows it."""
    template = (
        "{% for m in messages %}{% set later = messages[loop.index:]"
        " | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
        "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
        "<{{ m.role }}>{% if m.thinking and not later %}({{ m.thinking }})<eot>{% endif %}"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}<call>"
        "{% else %}{{ m.content }}{{ '<end>' if loop.last and not add_generation_prompt "
        "else '<eot>' }}{% endif %}{% endfor %}"
    )
    tokenizer = byte_tokenizer(template + PROMPT, SPECIAL)
    messages = [GO, calling({}, thinking="Look."), RESULT, ANSWER | {"reasoning_content": "So."}]
    assert learned_text(tokenizer, messages[:2]) == "(Look.)<eot>weather<call>"
    assert learned_text(tokenizer, messages) == "weather<call>(So.)<eot>No rain.<end>"
    assert spelled(tokenizer, ChatTemplate(tokenizer).turn_end_ids()) == "<end><call>"


@pytest.mark.parametrize("arguments", [{"city": "x"}, '{"city": "x"}'])
@pytest.mark.parametrize(
    "reading",
    ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"],
)
def test_arguments_are_given_in_the_form_that_the_template_reads(arguments, reading):
    tokenizer = byte_tokenizer(turns("<eot>", "<eot>", reading), SPECIAL)
    assert learned_text(tokenizer, [GO, calling(arguments)]) == f"{CALL}<eot>"


def test_a_conversation_with_tools_takes_the_tool_use_template():
    named = {"default": "{{ messages[0].content }}", "tool_use": turns("<eot>", "<call>")}
    tokenizer = byte_tokenizer([{"name": k, "template": v} for k, v in named.items()], SPECIAL)
    assert learned_text(tokenizer, [GO, calling({"city": "x"})], TOOLS) == f"{CALL}<call>"
    assert ChatTemplate(tokenizer).render([GO]) == "go"
    assert spelled(tokenizer, ChatTemplate(tokenizer).turn_end_ids()) == "<end><eot><call>"


@pytest.mark.parametrize(
    ("template", "weights", "wanted"),
    [
        (CLOSED, (0, 1), "four<eot>"),
        (CLOSED, (1.0, False), "five<eot>"),
        (turns("", ""), (1, 0), "five<user>"),
        (None, (0, None), "four<end>"),
    ],
)
def test_a_reply_of_no_weight_is_seen_and_not_learned(tmp_path, template, weights, wanted):
    five, four = (
        {"role": "assistant", "content": text, "weight": weight}
        for text, weight in zip(("five", "four"), weights, strict=True)
    )
    tokenizer = byte_tokenizer(template, SPECIAL)
    data = dataset(tmp_path / "test.jsonl", [{"messages": [GO, five, GO, four]}], tokenizer)
    seen, learned = seen_and_learned(data)
    assert "five" in seen and learned == wanted


def seen_and_learned(data):
    (batch,) = data.eval_batches("test", 1, 2048)
    seen, learned = batch["tokens"][batch["segments"] > 0], batch["targets"][batch["weights"] > 0]
    return spelled(data.tokenizer, seen), spelled(data.tokenizer, learned)


WITHOUT = (
    "{%% set messages = messages | rejectattr('role', 'eq', '%s') | list %%}"
    + CLOSED.replace("%", "%%")
)


@pytest.mark.parametrize(
    ("template", "row", "part"),
    [
        (WITHOUT % "system", {"messages": MESSAGES}, r"the text of message 1 \(system\)"),
        (
            WITHOUT % "tool",
            {"messages": [GO, calling({}), RESULT, ANSWER]},
            "the text of message 3",
        ),
        (None, {"messages": [GO, calling({})]}, "tool call 1 of message 2"),
        (
            CLOSED.replace("m.tool_calls %}<f>", "(m.tool_calls or [])[:1] %}<f>"),
            {"messages": [GO, ANSWER | {"tool_calls": calling({})["tool_calls"] * 2}]},
            "tool call 2 of message 2",
        ),
        (
            CLOSED.replace("m.content", "m.content if not m.tool_calls"),
            {"messages": [GO, calling({}, content="Let me see.")]},
            "the text of message 2",
        ),
        (None, {"messages": [GO, ANSWER], "tools": TOOLS}, '"tools"'),
    ],
    ids=["system", "result", "call", "second call", "text beside a call", "tools"],
)
def test_what_the_template_would_drop_is_refused_with_its_line(tmp_path, template, row, part):
    rows, tokenizer = [{"messages": [GO, ANSWER]}, row], byte_tokenizer(template, SPECIAL)
    with pytest.raises(moe.UserError, match=f"line 2: the chat template leaves out {part}"):
        dataset(tmp_path / "test.jsonl", rows, tokenizer).counts("test", 64)


def test_openais_older_functions_are_learned_as_tools(tmp_path):
    function = {"name": "weather", "arguments": '{"city":"x"}'}
    call = {"role": "assistant", "content": None, "function_call": function}
    old = [GO, call, RESULT | {"role": "function"}, ANSWER | {"tool_calls": []}]
    rows = {
        "old": {"messages": old, "functions": [TOOLS[0]["function"]]},
        "new": {"messages": [GO, calling({"city": "x"}), RESULT, ANSWER], "tools": TOOLS},
    }
    found = [
        seen_and_learned(
            dataset(tmp_path / k / "test.jsonl", [row], byte_tokenizer(CLOSED, SPECIAL))
        )
        for k, row in rows.items()
    ]
    assert found[0] == found[1] and found[0][1] == f"{CALL}<eot>No rain.<eot>"


def tool_row(arguments):
    tool = {"name": "weather", "parameters": dict.fromkeys(arguments, "any")}
    return {"messages": [GO, calling(arguments)], "tools": [tool]}


def test_rows_give_the_same_tokens_however_a_table_stores_them(tmp_path):
    rows = [tool_row({"city": "x", "days": 2}), tool_row({"days": 0.5, "zone": {"utc": 1}})]
    tokenizer, structs = byte_tokenizer(CLOSED, SPECIAL), pyarrow.Table.from_pylist(rows)
    texts = pyarrow.array([[*map(json.dumps, row["messages"])] for row in rows])
    json_column = texts.cast(pyarrow.list_(pyarrow.json_()))
    wanted = seen_and_learned(dataset(tmp_path / "lines/test.jsonl", rows, tokenizer))
    assert '{"city": "x", "days": 2}' in wanted[1]
    padded = dataset(tmp_path / "padded/test.jsonl", structs.to_pylist(), tokenizer)
    assert seen_and_learned(padded) == wanted
    writers = {"parquet": pyarrow.parquet.write_table, "arrow": pyarrow.feather.write_feather}
    for table in (structs, structs.set_column(0, "messages", json_column)):
        for suffix, write in writers.items():
            (folder := tmp_path / f"{suffix}{len(list(tmp_path.iterdir()))}").mkdir()
            (folder / "test").mkdir()
            write(table, folder / f"test/data.{suffix}")
            (folder / "test/state.json").write_text("{}")  # As `save_to_disk` leaves it.
            data = moe.register.problem["chat"](moe.Experiment(), folder).prepare(tokenizer)
            assert seen_and_learned(data) == wanted


def test_a_null_or_a_float_that_a_file_can_tell_from_padding_is_kept(tmp_path):
    arguments, tokenizer = {"zone": None, "days": 2.0}, byte_tokenizer(CLOSED, SPECIAL)
    for name, row in {
        "test.jsonl": {"messages": [GO, calling(arguments)]},
        "test.parquet": {"messages": [GO, calling(json.dumps(arguments))]},
    }.items():
        data = dataset(tmp_path / name[5:] / name, [row], tokenizer)
        assert json.dumps(arguments) in seen_and_learned(data)[1]


def test_a_date_that_arrow_parsed_is_text_again_and_a_time_is_refused(tmp_path):
    tokenizer = byte_tokenizer(CLOSED, SPECIAL)
    rows = [tool_row({"on": datetime.datetime(2024, 1, 2, hour)}) for hour in (0, 9)]
    data = dataset(tmp_path / "date/test.parquet", rows[:1], tokenizer)
    assert '{"on": "2024-01-02"}' in seen_and_learned(data)[1]
    with pytest.raises(moe.UserError, match=r"row 2, message 2.* the timestamp 2024-01-02 09"):
        dataset(tmp_path / "time/test.parquet", rows, tokenizer)
