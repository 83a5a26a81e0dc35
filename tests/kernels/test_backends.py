import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer import sharding
from moe_transformer.kernels import expert_ffn
from moe_transformer.kernels import self_test as trial
from moe_transformer.kernels.moe import backends, tpu
from moe_transformer.kernels.moe.backends import Backend, choose_backend
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.kernels.moe.weights import Weights
from tests.kernels.oracle import random_arrays, random_ids
from tests.tiny import tiny


def shapes(width=256, deep=False):
    def array(*shape):
        return jax.ShapeDtypeStruct(shape, "bfloat16")

    hidden = (array(4, 128, 128),) if deep else ()
    return array(64, width), Weights(array(4, width, 128), None, hidden, array(4, 128, width))


def test_auto_follows_the_device_and_the_shape(monkeypatch):
    assert choose_backend("auto", *shapes(), interpret=True) == "native"
    chip = tpu.plan._chip()
    monkeypatch.setattr(tpu.pltpu, "is_tpu_device", lambda: True)
    monkeypatch.setattr(tpu.pltpu, "get_tpu_info", lambda: chip)
    monkeypatch.setattr(sharding, "on_cpu", lambda: False)
    assert choose_backend("auto", *shapes()) == "tpu"
    assert choose_backend("auto", *shapes(deep=True)) == "cpu"
    assert choose_backend("auto", *shapes(width=2**17)) == "cpu"
    with pytest.raises(moe.UserError, match="width of 131072 does not fit"):
        choose_backend("tpu", *shapes(width=2**17))


@pytest.mark.parametrize("name", ["tpu", "gpu"])
def test_a_back_end_without_its_hardware_says_so(name):
    with pytest.raises(moe.UserError, match=f"the {name} expert back end cannot run: it needs"):
        expert_ffn(expert_ids=random_ids(4, 2, 3), **random_arrays(4, 2, 3), backend=name)


def does_not_compile(*arguments):
    raise RuntimeError("Mosaic failed to compile")


def wrong_gradient(x, ids, gates, *rest):
    return portable_ffn(x, ids, jax.lax.stop_gradient(gates), *rest)


def returns_nan(*arguments):
    return portable_ffn(*arguments) * np.nan


def loses_a_row(x, *rest):
    y = portable_ffn(x, *rest)
    return y * (np.arange(len(x)) != 1)[:, None]


def cannot_decode(x, *rest):
    return portable_ffn(x, *rest) * (len(x) > 1)


@pytest.fixture
def accelerator(monkeypatch):
    """Puts a function in the place of a TPU kernel that has its hardware."""
    yield lambda run: monkeypatch.setitem(backends.BACKENDS, "tpu", Backend(run, lambda *_: None))
    trial._fault.cache_clear()
    trial.warn_once.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_kernel_passes_its_trial(accelerator, dtype):
    accelerator(portable_ffn)
    assert trial.trusted_backend("auto", dtype, shapes(32)[1], "relu") == "tpu"


@pytest.mark.parametrize("kernel", [wrong_gradient, returns_nan, loses_a_row, cannot_decode])
def test_a_wrong_kernel_fails_it(accelerator, kernel):
    accelerator(kernel)
    with pytest.raises(moe.TrainingError, match="disagrees with the reference"):
        trial.trusted_backend("tpu", "float32", shapes(32)[1], "silu")


def test_training_falls_back_loudly_unless_the_kernel_was_named(
    accelerator, tmp_path, corpus, caplog
):
    accelerator(does_not_compile)
    caplog.set_level("INFO", "moe_transformer")
    run = tmp_path / "run"
    with pytest.raises(moe.TrainingError, match="Mosaic failed to compile"):
        moe.train(tiny({"moe.backend": "tpu"}), run, problem="text_file", data=corpus)
    assert not run.exists()

    moe.train(tiny(), run, problem="text_file", data=corpus, steps=1, mesh="data=1")
    assert caplog.text.count("FAILED ITS TRIAL") == 1
    assert "cpu expert kernel" in caplog.text
    assert moe.load(run).model.decoder.moe_0.expert.backend == "cpu"
    assert moe.train(tiny({"moe.backend": "cpu"}), run, steps=1, mesh="data=1").step == 1
