import io
import json
import subprocess
import sys

import pytest

import moe_transformer


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "moe_transformer", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "decode" in result.stdout
    assert "typer" in result.stderr and " jax" not in result.stderr


def test_list_and_show(moe):
    assert {"global", "moe"} <= set(json.loads(moe("list", "layers", "--json")[1]))
    assert "text_file" in moe("list", "problems")[1]
    shown = json.loads(
        moe("show", "--hparams=attention_lm_moe_debug", "--set=moe.k=8", "--json")[1]
    )
    assert shown["config"]["moe"]["k"] == 8
    assert shown["params_active"] == shown["params_total"]
    lines = moe("show", "--hparams=attention_lm_moe_debug")[1].splitlines()
    assert ["attention.rotary_interleaved", "False"] in [line.split() for line in lines]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs --hparams"),
        (["--hparams=attention_lm_moe_debg"], "Did you mean attention_lm_moe_debug?"),
        (["--hparams=attention_lm_moe_debug", "--problem=textfile"], "Did you mean text_file?"),
        (["--hparams=attention_lm_moe_debug", "--set=model.layers=ffnn"], "Did you mean ffn?"),
        (["--hparams=attention_lm_moe_debug", "--steps=0"], "--steps 0"),
        (["--hparams=attention_lm_moe_debug", "--problem=text_file", "--data=no.txt"], "no.txt"),
        (["--user-dir=nowhere"], "nowhere is not a folder"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_makes_nothing(moe, tmp_path, arguments, message):
    code, out, err = moe("train", "--run-dir", tmp_path / "run", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and message in err
    assert not (tmp_path / "run").exists()


def test_eval_takes_another_k_step_and_data(moe, trained, tmp_path):
    def scores(*arguments):
        return json.loads(
            moe("eval", "--run-dir", trained.directory, "--mesh=data=1", "--json", *arguments)[1]
        )

    assert scores("--set=moe.k=1")["loss"] != scores()["loss"] < scores("--step=20")["loss"]
    (tmp_path / "test.txt").write_text("a cat")
    assert scores("--split=test", "--data", tmp_path)["tokens"] == 6


def test_decode_reads_a_prompt_a_file_a_pipe_and_a_keyboard(moe, trained, tmp_path, monkeypatch):
    prompts = ["the [b]", "", "née"]
    texts = moe_transformer.generate(trained, prompts, max_new_tokens=5)
    expected = [{"prompt": p, "text": t} for p, t in zip(prompts, texts, strict=True)]
    saved = "\ufeffthe [b]\r\n\r\nnée\r\n".encode()
    (tmp_path / "prompts.txt").write_bytes(saved)
    command = ["decode", "--run-dir", trained.directory, "--mesh=data=1", "--max-new-tokens=5"]

    def decoded(*arguments):
        return [json.loads(line) for line in moe(*command, "--json", *arguments)[1].splitlines()]

    assert decoded("--from-file", tmp_path / "prompts.txt") == expected
    assert moe(*command, "--prompt", prompts[0])[1] == prompts[0] + texts[0] + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
    assert decoded() == expected
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(prompts)))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert decoded() == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    assert moe(*command) == (2, "", "error: standard input is empty: it has no line.\n")


def test_a_line_that_cannot_be_answered_loses_no_other(moe, bodies, tmp_path):
    (file := tmp_path / "lines").write_bytes(b"ab\n" + b"a" * 99 + b"\na\rb\nba\n")
    command = "--run-dir", bodies("aligned").directory, "--mesh=data=1", "--from-file", file
    code, out, err = moe("decode", *command)
    assert code == 2 and "prompt 2 takes 100 tokens" in err
    assert out.split("\n")[:2] == ["AB", ""] and out.split("\n")[3:] == ["BA", ""]


def test_json_lines_score_texts_with_line_breaks(moe, trained, tmp_path):
    rows = [{"prompt": "a.\nthe", "target": " cat.\n"}, {"target": "a" * 99}]
    (file := tmp_path / "pairs").write_text("\n".join(map(json.dumps, rows)))
    code, out, _ = moe("score", "--run-dir", trained.directory, "--from-file", file, "--json")
    first, second = map(json.loads, out.splitlines())
    assert first | rows[0] == first and first["tokens"] == 6 and first["log_prob"] < 0
    assert code == 0 and second["tokens"] == 99  # In windows.
