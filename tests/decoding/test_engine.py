import dataclasses
import io
import json

import pytest
import scipy.special

import moe_transformer as moe
from moe_transformer import Request
from moe_transformer.decoding import cached
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.options import Options
from tests.cli.conftest import moe as cli  # noqa: F401
from tests.decoding.test_generation import full_logits
from tests.interop.stored import native_run
from tests.tiny import pack

REQUESTS = [
    Request("the c", temperature=0, max_new_tokens=25),
    Request("a dog and a cat sat on the mat", seed=3, top_k=3, max_new_tokens=2),
    Request("", seed=4, top_p=0.8, temperature=1.5, max_new_tokens=9),
    Request("née", seed=5, max_new_tokens=0),
    Request("a", seed=6, stop=["at", "."], max_new_tokens=40),
    Request("on", seed=7, top_k=100, max_new_tokens=18),
]


def test_a_rows_result_is_its_own_and_its_options_compile_nothing(trained):
    together = moe.generate(trained, REQUESTS, batch_size=3)
    programs = cached.step._cache_size()
    assert moe.generate(trained, REQUESTS[::-1], batch_size=3)[::-1] == together
    assert moe.generate(trained, REQUESTS, batch_size=3, refill=False) == together
    moe.generate(
        trained, ["the", "a", "dog"], top_p=0.3, temperature=0.2, stop="x", max_new_tokens=3
    )
    assert cached.step._cache_size() == programs
    assert [moe.generate(trained, [own])[0] for own in REQUESTS] == together
    whole = moe.generate(trained, [dataclasses.replace(REQUESTS[4], stop=None)])[0]
    assert together[4] == whole.split("at")[0].split(".")[0] != whole


@pytest.mark.slow
def test_slots_are_refilled_with_any_state_and_on_a_mesh(tmp_path):
    layers = "(mla,gated_delta,local[window=3],moe[capacity_factor=1])*2,lstm"
    native_run(tmp_path, {"model.layers": layers, "model.scan_repeats": 2})
    alone = moe.generate(moe.load(tmp_path, mesh="data=1"), REQUESTS, batch_size=1)
    assert moe.generate(moe.load(tmp_path, mesh="data=2,expert=2"), REQUESTS, batch_size=5) == alone


def test_text_streams_in_whole_characters_and_holds_back_a_stop_string(trained):
    frame = Frame(trained, trained.model.tasks[0])
    job, parts = Job(frame, frame.rows.piece([]), Options(stop="ENDS"), 0), []
    job.on_text = parts.append
    for byte in "né€ENd ENDS x".encode():
        if job.left:
            job.add([byte], [256])
    assert parts == ["n", "é", "€", "ENd", " "] and job.text() == "né€ENd "
    parts = []
    texts = moe.generate(trained, REQUESTS, batch_size=3, on_text=lambda *part: parts.append(part))
    assert ["".join(text for i, text in parts if i == n) for n in range(6)] == texts
    assert len(parts) > 30


def test_scores_are_packed_rolled_and_say_whether_they_are_greedy(trained):
    greedy = moe.generate(trained, ["the c"], temperature=0, max_new_tokens=4)[0]
    pairs = [
        ("the c", greedy),
        ("the c", greedy[:3] + "#"),
        ("a", "x"),
        ("", ""),
        ("a dog", " ran" * 9),
    ]
    found = list(moe.score(trained, pairs))
    assert [own.is_greedy for own in found] == [True, False, False, True, False]
    for (prompt, target), (log_prob, count) in zip(pairs, found, strict=True):
        ids, wanted = [256, *(prompt + target).encode()], 0
        for at in range(len(prompt) + 1, len(ids)):
            stop = min(max(-(-at // 8) * 8, 16), len(ids) - 1)
            start = max(stop - 16, 0)
            logits = full_logits(trained.model, pack([ids[start:at]], length=16))[at - start - 1]
            wanted += scipy.special.log_softmax(logits)[ids[at]]
        assert (log_prob, count) == (pytest.approx(wanted, abs=1e-4), len(target.encode()))


def test_a_chat_keeps_its_cache_and_answers_as_it_would_afresh(trained, monkeypatch):
    run = moe.load(trained.directory, settings={"train.seq_len": 128}, mesh="data=1")
    lengths, prefill = [], cached.prefill

    def counted(model, batch, *rest, **options):
        lengths.append(batch["segments"].sum())
        return prefill(model, batch, *rest, **options)

    monkeypatch.setattr(cached, "prefill", counted)
    chat = moe.Chat(run, "Be a cat.", max_new_tokens=4)  # Greedy by default.
    first, second = chat.say("the"), chat.say("a dog")
    assert lengths[1] == len("?$\nUser:\na dog\nAssistant:\n")
    afresh = moe.Chat(run, temperature=0, max_new_tokens=4)
    afresh.messages = chat.messages[:3]
    assert afresh.say("a dog") == second and chat.messages[2]["content"] == first
    assert chat.say("a" * 70) and lengths[-1] <= 124 and len(chat.messages) == 7
    with pytest.raises(moe.UserError, match="this message takes"):
        chat.say("a" * 200)


def test_the_commands_stream_what_they_would_print_whole(trained, cli, monkeypatch):  # noqa: F811
    common = "--run-dir", trained.directory, "--mesh=data=1", "--max-new-tokens=4"
    asked = "decode", *common, "--prompt=the", "--stop=."
    assert cli(*asked)[1] == f"the{json.loads(cli(*asked, '--json')[1])['text']}\n"
    replies = []
    for flags in ((), ("--json",)):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"the\n\na dog\n")))
        replies.append(cli("chat", *common, "--set=train.seq_len=128", *flags)[1])
    texts = [json.loads(line)["text"] for line in replies[1].splitlines()]
    assert len(texts) == 2 and replies[0] == "".join(f"{text}\n" for text in texts)
