import os
import sys

import pytest

from moe_transformer.core import caches


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """That of a command, which has not loaded JAX yet."""
    monkeypatch.delitem(sys.modules, "jax")
    monkeypatch.setattr(os, "environ", {"MOE_CACHE_DIR": str(tmp_path)})
    return os.environ


def test_the_least_recently_used_programs_go_and_jax_takes_no_lock(
    environment, monkeypatch, tmp_path
):
    monkeypatch.setattr(caches, "MAX_COMPILED_BYTES", 25)
    (folder := tmp_path / "compiled").mkdir()
    for name, used in (("a", 3), ("b", 1), ("c", 2)):
        (path := folder / f"{name}-cache").write_bytes(bytes(10))
        os.utime(path, (used, 0))
    caches.keep_compiled_programs()
    assert sorted(path.name for path in folder.iterdir()) == ["a-cache", "c-cache"]
    assert environment["JAX_COMPILATION_CACHE_DIR"] == str(folder)
    assert "JAX_COMPILATION_CACHE_MAX_SIZE" not in environment


@pytest.mark.parametrize(("place", "wanted"), [("gs://bucket/jax", "none"), ("/mnt/jax", None)])
def test_xla_is_not_given_a_bucket(environment, place, wanted):
    environment["JAX_COMPILATION_CACHE_DIR"] = place
    caches.keep_compiled_programs()
    assert environment.get("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES") == wanted


def test_a_mesh_of_cpus_keeps_no_programs(environment):
    environment["JAX_NUM_CPU_DEVICES"] = "4"
    caches.keep_compiled_programs()
    assert "JAX_COMPILATION_CACHE_DIR" not in environment
