import importlib
import importlib.util
import types
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("cpu", "system_info", "unused"),
    [
        (["AVX2"], "CPU : SSE3 = 1 | LLAMAFILE = 1 | OPENMP = 1 | REPACK = 1 | ", "AVX2"),
        (["AVX2", "AVX512F"], "AVX = 1 | AVX2 = 1 | AVX512 = 0 | AVX512_VNNI = 1 | ", "AVX512"),
        (["AVX2", "AVX512F"], "CPU : AVX = 1 | AVX2 = 1 | AVX512 = 1 | ", None),
        (["ASIMD"], "CPU : NEON = 1 | ARM_FMA = 1 | ", None),
    ],
)
def test_a_llama_cpp_that_does_not_use_the_cpu_is_no_peer(monkeypatch, cpu, system_info, unused):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    peer = importlib.import_module("llama_peer")
    library = types.SimpleNamespace(__version__="0", llama_print_system_info=system_info.encode)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(peer, "_library", lambda: library)
    monkeypatch.setattr(peer, "CPU_FEATURES", dict.fromkeys(cpu, True))
    if unused:
        with pytest.raises(SystemExit, match=f"built without {unused},"):
            peer.is_installed()
    else:
        assert peer.is_installed()
