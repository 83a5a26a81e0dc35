import threading

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core.sharding import Device, abstract_mesh
from moe_transformer.kernels import autotuning, choice, expert_ffn
from moe_transformer.kernels.moe import backends, tpu
from moe_transformer.kernels.moe.backends import Backend
from moe_transformer.kernels.moe.gpu import support
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.kernels.moe.reference import ExpertWeights, Shapes
from moe_transformer.kernels.moe.selection import ExpertsSpec
from tests.kernels.oracle import random_arrays, random_ids
from tests.tiny import tiny

CPU = Device("cpu", "cpu")


def shapes(width=256, deep=False, dtype="bfloat16", tokens=256):
    def array(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    hidden = (array(4, 128, 128),) if deep else ()
    return Shapes(
        array(tokens, width),
        ExpertWeights(array(4, width, 128), None, hidden, array(4, 128, width)),
    )


def chosen(device, backend="auto", **options):
    return choice.choose(ExpertsSpec("silu", shapes(**options), 2, backend), device).kernel


def test_auto_follows_the_device_and_the_shape(monkeypatch):
    chip, v5e = tpu.plan._chip(), Device("tpu", "TPU v5 lite")
    assert chosen(CPU) == "native"
    assert chosen(Device("gpu", "NVIDIA A100-SXM4-80GB")) == "static"
    assert chosen(Device("gpu", "NVIDIA A100-SXM4-80GB"), tokens=16) == "direct"
    monkeypatch.setattr(tpu.pltpu, "is_tpu_device", lambda: True)
    monkeypatch.setattr(tpu.pltpu, "get_tpu_info", lambda: chip)
    assert chosen(v5e) == "tpu"
    assert chosen(v5e, deep=True) == chosen(v5e, width=2**17) == "static"
    with pytest.raises(moe.UserError, match="width of 131072 does not fit"):
        chosen(v5e, "tpu", width=2**17)


def test_a_kernel_that_is_known_to_be_faulty_is_passed_over_only_by_who_knows():
    spec = ExpertsSpec("silu", shapes(), 2)
    assert choice.Kernels(faulty=frozenset({"native"})).of(spec) == "cpu"
    assert choice.Kernels().of(spec) == "native"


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
    yield lambda run: monkeypatch.setitem(
        backends.BACKENDS, "tpu", Backend(run, needs_self_test=True)
    )
    choice._fault.cache_clear()
    choice._warn_once.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_kernel_passes_its_self_test(accelerator, dtype):
    accelerator(portable_ffn)
    assert chosen(CPU, width=32, dtype=dtype) == "tpu"


@pytest.mark.parametrize("kernel", [wrong_gradient, returns_nan, loses_a_row, cannot_decode])
def test_a_wrong_kernel_fails_it_even_inside_a_trace(accelerator, kernel):
    accelerator(kernel)
    with pytest.raises(moe.TrainingError, match="disagrees with the reference"):
        jax.eval_shape(lambda: chosen(CPU, "tpu", width=32, dtype="float32"))


def test_a_fault_that_takes_the_device_down_stops_with_the_way_round(accelerator, monkeypatch):
    def lost(*_, **__):
        raise jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    def faults(*_):
        monkeypatch.setattr(jax, "device_put", lost)
        lost()

    accelerator(faults)
    with pytest.raises(moe.TrainingError, match=r"tpu has left.*ILLEGAL.*moe\.backend=static"):
        chosen(CPU, width=32, dtype="float32")


def test_a_kernel_that_hangs_ends_the_process_with_the_way_round(accelerator, monkeypatch, capsys):
    ended, codes = threading.Event(), []
    monkeypatch.setattr(autotuning, "HANG_SECONDS", 0.1)
    monkeypatch.setattr(autotuning.os, "_exit", lambda code: (codes.append(code), ended.set()))
    accelerator(lambda *arguments: ended.wait(60) and portable_ffn(*arguments))
    chosen(CPU, width=32, dtype="float32")
    assert codes[0] == 1 and "add --set moe.backend=static" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "precision", "kernel"),
    [
        ("float32", "default", "gpu"),
        ("float32", "highest", "static"),
        ("bfloat16", "highest", "gpu"),
    ],
)
def test_hopper_declines_a_precision_that_it_cannot_give(monkeypatch, dtype, precision, kernel):
    monkeypatch.setattr(jax, "__version_info__", (0, 11))
    monkeypatch.setitem(backends.BACKENDS, "gpu", Backend(None, support.unsupported_reason))
    spec, h100 = ExpertsSpec("silu", shapes(dtype=dtype), 2), Device("gpu", "NVIDIA H100 80GB HBM3")
    with (
        jax.sharding.use_abstract_mesh(abstract_mesh({}, h100)),
        jax.default_matmul_precision(precision),
    ):
        assert choice.Kernels().of(spec) == choice.Kernels(((spec, "gpu"),)).of(spec) == kernel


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
    assert caplog.text.count("FAILED ITS SELF-TEST") == 1
    assert "native expert kernel" in caplog.text
    assert moe.load(run).model.decoder.moe_0.choose_kernel("float32") == "native expert kernel"
    assert moe.train(tiny({"moe.backend": "cpu"}), run, steps=1, mesh="data=1").step == 1
