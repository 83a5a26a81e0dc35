"""Each instruction set and number of threads gives what the usual build gives.

tests/kernels/test_native.py holds that build to the oracles.
"""

import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_transformer.core import native_build as build
from moe_transformer.core.weights import sliced
from moe_transformer.kernels.native import ffi
from tests.kernels.native_cases import CASES, both_passes

STRICT = ["-Wall", "-Wextra", "-Werror", f"-I{build.SOURCES}"]
ARM = "aarch64-linux-gnu-g++"
AVX2 = ["-march=x86-64", "-mavx2", "-mfma"]
# A user's CXX may ask for fast maths, which the build must undo.
# For each: its flags, and the macro by which this CPU shows that it can run them.
BUILDS = {
    "sse2": (["-march=x86-64"], "__SSE2__"),
    "avx2": ([*AVX2, "-mtune=znver3", "-ffast-math"], "__AVX2__"),
    "avx512": (["-march=skylake-avx512"], "__AVX512F__"),
    "avx512_bf16": (["-march=cooperlake"], "__AVX512BF16__"),
    "emulated_pairs": (["-DMOE_EMULATE_PAIR_DOT"], "__cplusplus"),
    "sanitized": ([*AVX2, "-fsanitize=address,undefined", "-fno-sanitize-recover"], "__AVX2__"),
}


@pytest.fixture(scope="module")
def calls():
    """(kernel, options, inputs, outputs) of every call that the cases make."""
    recorded, call = [], ffi.call

    def record(kernel, inputs, shapes, *options, **dtype):
        def note(inputs, outputs):
            recorded.append((kernel, options, *jax.tree.map(np.array, (inputs, outputs))))

        outputs = call(kernel, inputs, shapes, *options, **dtype)
        jax.debug.callback(note, [*map(sliced, inputs)], outputs)
        return outputs

    def run(case, *arrays):
        with jax.disable_jit():  # An earlier test's trace would not record.
            return both_passes(case.native, arrays), case.native(*arrays)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ffi, "call", record)
        for case in CASES.values():
            run(case, *map(jnp.asarray, case.arrays()))
        jax.effects_barrier()
    sources = "".join(path.read_text() for path in build.SOURCES.glob("*.cc"))
    assert len({kernel for kernel, *_ in recorded}) == sources.count("MOE_KERNEL(")
    return recorded


def encode(calls):
    def ints(*values):
        return np.array(values, np.int64).tobytes()

    def header(a):
        return ints(a.itemsize, a.ndim, *a.shape)

    parts = [ints(len(calls))]
    for kernel, options, inputs, outputs in calls:
        parts += ints(len(kernel)), kernel.encode()
        parts += ints(len(options)), np.array(options, np.float64).tobytes()
        parts += ints(len(inputs)), *(header(a) + a.tobytes() for a in inputs)
        parts += ints(len(outputs)), *map(header, outputs)
    return b"".join(parts)


def replay(command, calls, threads):
    done = subprocess.run([*command, str(threads)], input=encode(calls), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout


def assert_as_recorded(calls, data):
    for kernel, _, inputs, outputs in calls:
        # An input that lies near a tie may be rounded to its other neighbour.
        tolerance = 2e-2 if any(a.itemsize < 4 for a in inputs) else 2e-5
        for i, want in enumerate(outputs):
            got, data = np.frombuffer(data, want.dtype, want.size), memoryview(data)[want.nbytes :]
            if not (kernel.startswith(("experts", "grouped")) and i == 1):  # The workspace.
                atol = tolerance * np.abs(want).max(where=np.abs(want) < 1e20, initial=0)
                np.testing.assert_allclose(got, want.ravel(), 0, atol, False, f"{kernel} {i}")
    assert not len(data)


def build_replay(command, folder, link=()):
    sources = sorted(path for path in build.SOURCES.glob("*.cc") if path.name != "xla.cc")
    sources.append(Path(__file__).with_name("replay.cc"))
    build.build([*command, *STRICT], sources, folder / "replay", link)
    return folder / "replay"


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.slow
def test_each_instruction_set_on_1_to_8_threads(name, calls, tmp_path):
    flags, macro = BUILDS[name]
    macros = subprocess.check_output([*build.compiler(), "-dM", "-E", "-x", "c++", "/dev/null"])
    if f"{macro} ".encode() not in macros:
        pytest.skip(f"this CPU has no {name}")
    program = build_replay([*build.compiler(), *flags], tmp_path)
    assert_as_recorded(calls, alone := replay([program], calls, 1))
    differing = [n for n in range(2, 9) if replay([program], calls, n) != alone]
    assert not differing, "these numbers of threads gave other bits than one thread"


@pytest.mark.parametrize("march", ["armv8-a", "armv8.6-a+bf16+dotprod"])
@pytest.mark.slow
def test_arm_under_emulation(march, calls, tmp_path):
    if not (shutil.which(ARM) and shutil.which("qemu-aarch64")):
        pytest.skip(f"it needs {ARM} and qemu-aarch64")
    program = build_replay([ARM, f"-march={march}"], tmp_path, ["-static"])
    assert_as_recorded(calls, replay(["qemu-aarch64", "-cpu", "max", program], calls, 3))
