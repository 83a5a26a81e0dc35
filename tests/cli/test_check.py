import json

import pytest

from moe_transformer import register

PLUG_IN = """
from moe_transformer import register
from moe_transformer.layers import Layer, Stats

@register.layer
class Reverse(Layer):
    def __call__(self, x, context, state=None):
        return x[:, ::-1], state, Stats()
"""


def test_a_sound_layer_exits_0_with_a_table(moe):
    code, out, _ = moe("check", "--layer=timing", "--set=model.hidden_size=4")
    assert code == 0
    assert [line.split()[1] for line in out.splitlines()[2:]] == ["kept"] * 9


def test_a_leaking_plug_in_exits_1(moe, tmp_path, monkeypatch):
    assert "reverse" not in register.layer
    monkeypatch.setattr(register.layer, "plug_ins", dict(register.layer.plug_ins))
    (tmp_path / "mine.py").write_text(PLUG_IN)
    code, out, _ = moe("check", "--layer=reverse", "--user-dir", tmp_path, "--json")
    report = json.loads(out)
    assert (code, report["ok"], report["subject"]) == (1, False, "layer reverse")
    assert report["promises"]["causal"]["result"] == "broken"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one of"),
        (["--layer=ffn", "--router=top_k"], "exactly one of"),
        (["--layer=ffnn"], "Did you mean ffn?"),
        (["--layer=ffn["], "expected a setting's name"),
        (["--layer=ffn[gatd=no]"], "Did you mean gated?"),
        (["--router=topk"], "Did you mean top_k?"),
        (["--hparams=attention_lm_moe_debg"], "Did you mean attention_lm_moe_debug?"),
        (["--layer=global", "--set=attention.num_heads=5"], "does not divide"),
    ],
)
def test_a_mistake_exits_2_with_one_message(moe, arguments, message):
    code, out, err = moe("check", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and message in err


def test_devices_are_simulated_before_a_plug_in_loads_jax(moe, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    (tmp_path / "mine.py").write_text("import os; print(os.environ['JAX_NUM_CPU_DEVICES'])")
    assert moe("check", "--user-dir", tmp_path)[1] == "8\n"
