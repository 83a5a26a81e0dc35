import functools
import gc
import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path

# These are read when JAX loads. Tests are tiny, so their time is the compiler's.
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ  # Workers share the caches of their parent.
SCRATCH = os.environ["MOE_TEST_SCRATCH"] if IS_WORKER else tempfile.mkdtemp(prefix="moe-tests-")
IS_OPTIMISED = "MOE_TEST_OPTIMISED" in os.environ  # Compiles as users do.
os.environ |= {
    "MOE_TEST_SCRATCH": SCRATCH,
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",
    "XLA_FLAGS": "" if IS_OPTIMISED else "--xla_backend_optimization_level=0",
    "JAX_COMPILATION_CACHE_DIR": str(Path(__file__).parents[1] / ".pytest_cache" / "compiled"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
    "TPU_SKIP_MDS_QUERY": "1",
    "MOE_CACHE_DIR": f"{SCRATCH}/data",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    **{f"WANDB_{kind}_DIR": f"{SCRATCH}/wandb" for kind in ("CACHE", "CONFIG", "DATA")},
}
# Later versions abort at the first of these flags.
if importlib.metadata.version("jaxlib").startswith("0.10.") and not IS_OPTIMISED:
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
gc.set_threshold(100_000, 50, 50)  # Tracing makes many objects that live long.

import hypothesis  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from jax.experimental.compilation_cache import compilation_cache  # noqa: E402

import moe_transformer as moe  # noqa: E402
from tests.bodies import train_body  # noqa: E402
from tests.interop.stored import MODELS  # noqa: E402
from tests.tiny import tiny  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_unconfigure():
    if not IS_WORKER:
        shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """About 3 KB of short sentences, so that a few dozen steps cross an epoch."""
    rng = np.random.default_rng(0)
    words = ["the", "cat", "sat", "on", "a", "mat", "and", "née", "dog", "ran"]
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("".join(" ".join(rng.choice(words, 6)) + ".\n" for _ in range(130)), "utf-8")
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus):
    """A finished run, which no test may change."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    return moe.train(tiny(), folder, problem="text_file", data=corpus, mesh="data=1")


@pytest.fixture(scope="session")
def bodies(tmp_path_factory):
    """From a name in tests/bodies.py to its finished run, which no test may change."""
    return functools.cache(lambda name: train_body(name, tmp_path_factory.mktemp(name) / "run"))


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """From a stored model's name to its run directory, which no test may change."""

    @functools.cache
    def run_dir(name):
        moe.import_hf(MODELS / name, folder := tmp_path_factory.mktemp(name) / "run")
        return folder

    return run_dir


@pytest.fixture
def no_cached_programs():
    """On a mesh of CPUs, a program from the cache can hang, as core/caches.py says."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()
