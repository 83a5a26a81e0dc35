import json

import jax
import pytest

from moe_transformer.experiments.bench import measuring
from moe_transformer.kernels.moe import backends
from moe_transformer.kernels.moe.portable import portable_ffn
from tests.tiny import TINY

COMMAND = "bench", "--hparams=attention_lm_moe_debug", *(f"--set={k}={v}" for k, v in TINY.items())
pytestmark = pytest.mark.slow


def test_every_kernel_and_collective_is_checked_and_timed(moe):
    code, out, _ = moe(*COMMAND, "--mesh=data=2,expert=2", "--json")
    report = json.loads(out)
    assert code == 0 and report["ok"]
    assert all(row["seconds"] > 0 and not row["fault"] for row in report["kernels"])
    names = {row["kernel"] for row in report["kernels"]}
    assert {"native", "cpu", "spans", "ragged", "padded", "all-reduce", "all-gather"} < names
    assert any(row["dense_seconds"] for row in report["kernels"])
    assert report["training"]["tokens_per_second"] > 0 and list(report["decoding"]) == ["1", "16"]


def test_a_kernel_that_is_wrong_only_in_decoding_fails_it(moe, monkeypatch):
    def wrong(x, *rest):
        return portable_ffn(x, *rest) * (1 if len(x) > 1 else 1.01)

    monkeypatch.setitem(backends.BACKENDS, "tpu", backends.Backend(wrong))
    code, out, _ = moe(*COMMAND, "--mesh=data=1")
    assert code == 1 and out.count("WRONG: it disagrees with the reference by 1.0%") == 1


def test_a_named_kernel_is_checked_and_a_failed_step_still_gives_a_report(moe, monkeypatch):
    def fails(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(measuring, "_time_training", fails)
    # With a window of 1, the gradients of queries and keys are 0.
    more = "moe.backend=static", "model.layers=local[window=1],moe"
    code, out, _ = moe(*COMMAND, *(f"--set={setting}" for setting in more), "--mesh=data=1")
    assert code == 1 and "training failed" in out and "WRONG" not in out
    assert "static          right" in out
