"""What training does only on accelerators, made to happen on the CPU."""

import threading
import time

import jax
import jax.numpy as jnp
import pytest

import moe_transformer as moe
from moe_transformer.distributed.gpu_flags import compiler_options
from moe_transformer.kernels.moe import all_to_all, backends
from moe_transformer.kernels.moe.backends import Backend
from moe_transformer.kernels.moe.portable import portable_ffn
from moe_transformer.runs.record import read_record
from moe_transformer.training import loop, run_setup
from moe_transformer.training.prefetch import Prefetcher
from tests.tiny import curve, tiny

SHAPE = 128, 16  # Of the tiny step's tokens.


def delayed(seconds, calls):
    def wait(a):
        calls.append(seconds)
        time.sleep(seconds)
        return a

    def run(x, ids, *rest):
        return portable_ffn(x, jax.pure_callback(wait, ids, ids), *rest)

    return run


def wrong_at_the_real_shape(x, *rest):
    return portable_ffn(x, *rest) * (1 + (x.shape == SHAPE))


def hungry(x, ids, *rest):
    ballast = jnp.sort(jnp.arange(2**27) ^ ids[0, 0])
    return portable_ffn(x, ids + (ballast[5] < 0), *rest)


@pytest.fixture
def train(tmp_path, corpus, monkeypatch, caplog):
    monkeypatch.setattr(run_setup, "_measures_kernels", lambda _: True)
    caplog.set_level("INFO", "moe_transformer")

    def run(steps, settings=None, mesh="data=1"):
        config = tiny({"model.layers": "moe"} | (settings or {}))
        moe.train(config, tmp_path, problem="text_file", data=corpus, steps=steps, mesh=mesh)
        return {w.operation: w.kernel for w in read_record(tmp_path).kernels.winners}

    return run


def test_the_fastest_right_kernel_wins_and_a_resumed_run_keeps_it(
    train, monkeypatch, caplog, tmp_path
):
    calls = []
    field = {"tpu": wrong_at_the_real_shape, "gpu": delayed(0, calls), "tokamax": hungry}
    for name, run in (field | {"native": delayed(0.1, []), "cpu": delayed(0.1, [])}).items():
        monkeypatch.setitem(backends.BACKENDS, name, Backend(run))
    assert train(1) == {"experts": "gpu"}
    assert "tpu loses: it disagrees with the reference by 100" in caplog.text
    assert moe.load(tmp_path, mesh="data=1").model._kernels.faulty == {"tpu"}
    assert "tokamax loses: it needs" in caplog.text and "cpu loses: it takes 1" in caplog.text

    monkeypatch.setitem(backends.BACKENDS, "native", Backend(portable_ffn))
    monkeypatch.setitem(backends.BACKENDS, "gpu", Backend(delayed(0.01, calls)))
    assert train(3) == {"experts": "gpu"} and calls.count(0.01) >= 2
    assert "gpu stays, as recorded" in caplog.text

    monkeypatch.setitem(backends.BACKENDS, "gpu", Backend(lambda *_: 1 / 0))
    assert train(4) == {"experts": "native"}


@pytest.mark.slow
def test_a_refused_collective_gives_way_to_the_padded_one(train, monkeypatch, caplog):
    def refused(*arguments, real=all_to_all.emulated_all_to_all, **options):
        if "measuring" in caplog.text:  # A real system refuses when it runs, not when it traces.
            raise RuntimeError("fallback to NCCL is not allowed")
        return real(*arguments, **options)

    monkeypatch.setattr(all_to_all, "emulated_all_to_all", refused)
    assert "exchange" not in train(1, {"moe.exchange": "padded"}, "expert=2")
    caplog.clear()
    assert train(2, mesh="expert=2")["exchange"] == "padded"
    assert "ragged loses: it did not compile or run (RuntimeError: fallback" in caplog.text


def test_prefetching_changes_no_step(trained, tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(loop, "_prefetch_depth", lambda *_: 2)
    moe.train(tiny(), tmp_path, problem="text_file", data=corpus, mesh="data=1")
    assert curve(tmp_path) == curve(trained.directory)


def test_a_batch_is_made_ahead_on_another_thread_and_its_error_waits_its_turn():
    made = {}

    def make(step):
        made[step] = threading.current_thread()
        return 1 / (2 - step)

    with Prefetcher(make, stop=4, depth=2) as batches:
        assert batches.take(0) == 0.5
        batches.rest()
        assert list(made) == [0, 1, 2] and threading.current_thread() not in made.values()
        assert batches.take(1) == 1
        with pytest.raises(ZeroDivisionError):
            batches.take(2)
        batches.rest()
    assert list(made) == [0, 1, 2, 3]


def test_the_users_own_xla_flag_stands(monkeypatch):
    flag = "xla_gpu_enable_latency_hiding_scheduler"
    assert compiler_options("gpu", deterministic=False) == {flag: True}
    assert compiler_options("cpu", deterministic=True) == {}
    monkeypatch.setenv("XLA_FLAGS", f"--{flag}=false")
    assert list(compiler_options("gpu", deterministic=True)) == [
        "xla_gpu_exclude_nondeterministic_ops"
    ]
