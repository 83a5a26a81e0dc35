"""Compiling at first use, what happens without a compiler, and what a Python caller gets."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.core import native_build as build
from moe_transformer.kernels import expert_ffn
from moe_transformer.kernels.native import ffi
from moe_transformer.models import build_model
from tests.kernels.oracle import oracle, random_arrays, random_ids
from tests.tiny import curve, pack, tiny


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A small stand-in for src/, and an empty cache. Paths have what shells and globs dislike."""
    (folder := tmp_path / "src [1]").mkdir()
    (folder / "one.cc").write_text("int one() { return 1; }")
    monkeypatch.setattr(build, "SOURCES", folder)
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "my 'cache'"))
    return folder


@pytest.fixture
def unloaded():
    for forget in (caches := [ffi._load.cache_clear, ffi._warn_once.cache_clear]):
        forget()
    yield
    for forget in caches:
        forget()


def test_callers_at_once_compile_once(sources, caplog):
    caplog.set_level("INFO", "moe_transformer")
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: build.library(), range(4)))
    assert build.library() == path and path.exists()
    assert caplog.text.count("compiling") == 1


def test_a_damaged_library_is_made_again(sources):
    whole = (path := build.library()).read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert build.library().read_bytes() == whole


def test_the_source_the_compiler_and_jaxlib_each_change_the_library(sources, monkeypatch):
    paths = {build.library()}
    (sources / "new.h").write_text("")
    paths.add(build.library())
    monkeypatch.setenv("CXX", "c++ -DOTHER")
    paths.add(build.library())
    monkeypatch.setattr(build.importlib.metadata, "version", lambda _: "9.9")
    assert len(paths | {build.library()}) == 4


def test_a_failed_build_names_its_error_and_leaves_no_library(sources):
    (sources / "two.cc").write_text("#error no luck")
    with pytest.raises(build.BuildError, match="no luck"):
        build.library()
    assert not [p for p in sources.parent.rglob("*") if p.suffix in (".so", ".o")]


@pytest.mark.parametrize("compiler", ["no-such-c++", shutil.which("false"), "c++ 'open"])
def test_without_a_compiler_auto_says_so_once_and_native_is_refused(
    compiler, unloaded, monkeypatch, caplog
):
    monkeypatch.setenv("CXX", compiler)
    ids, arrays = random_ids(9, 2, 3), random_arrays(9, 2, 3)
    with pytest.raises(moe.UserError, match=r"native expert back end cannot run: .*Install a C"):
        expert_ffn(expert_ids=ids, **arrays, backend="native")
    assert not caplog.records
    for _ in range(2):
        np.testing.assert_allclose(
            expert_ffn(expert_ids=ids, **arrays), oracle(ids, **arrays), 0, 1e-5
        )
    (message,) = caplog.messages
    assert "portable" in message and "CXX" in message and "\n" not in message


def test_a_cache_that_cannot_be_written_is_named(unloaded, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "file"))
    assert "MOE_CACHE_DIR" in ffi.unsupported_reason()


def test_a_library_that_fails_its_self_test_is_not_used(sources, unloaded):
    visible = 'extern "C" __attribute__((visibility("default")))'
    (sources / "one.cc").write_text(visible + " bool moe_self_test() { return false; }")
    assert "computes wrongly" in ffi.unsupported_reason()


def test_both_paths_give_one_loss_curve(tmp_path, corpus, monkeypatch, caplog):
    caplog.set_level("INFO", "moe_transformer")
    config = tiny({"model.layers": "local[window=5],ffn,global,moe", "moe.router": "top_k"})
    losses = []
    for setting, kernel in (("1", "native"), ("0", "cpu")):
        monkeypatch.setenv("MOE_NATIVE", setting)
        moe.train(
            config, tmp_path / kernel, problem="text_file", data=corpus, steps=8, mesh="data=1"
        )
        assert f"{kernel} expert kernel" in caplog.text
        losses.append([row["train/loss"] for row in curve(tmp_path / kernel)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_remat_dots_keeps_the_native_projections():
    def matmuls(remat):
        model = build_model(
            tiny({"model": {"layers": "ffn", "preprocess": "none", "remat": remat}}), 11
        )
        batch, key = pack([[1, 2, 3]], length=4), jax.random.key(0)
        lowered = jax.jit(jax.grad(lambda m: (m(batch, key=key)[0] ** 2).sum())).lower(model)
        return lowered.as_text().count(f"@{ffi.TARGET}")

    assert 0 < matmuls("none") == matmuls("dots") < matmuls("full")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_importing_the_package_spares_a_step_its_page_faults():
    script = """
import resource, sys, jax
if sys.argv[1:]: import moe_transformer
f, faults = jax.jit(lambda x: jax.lax.top_k(x[:, None] * x, 1)[0].sum()), []
for _ in range(12):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    f(jax.numpy.ones(4500)).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(min(faults))
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    without, ours = (
        int(subprocess.check_output([sys.executable, "-c", script, *more], env=env))
        for more in ([], ["import"])
    )
    assert ours < without / 10 and without > 30  # Even in huge pages, the temporary takes 38.
