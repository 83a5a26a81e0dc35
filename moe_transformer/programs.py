"""`jax.jit` that reuses a compiled program between runs, and if it can, skips the tracing too."""

import collections
import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import platform
import sys
import uuid
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from moe_transformer import caches
from moe_transformer.registry import has_plug_ins

MAX_IN_MEMORY, MAX_ON_DISK = 32, 128
_compiled: collections.OrderedDict[Any, jax.stages.Compiled] = collections.OrderedDict()


class Program:
    """Calls `f`, which may consume its first argument, with `outputs` as its results' shardings.

    A function that lowers to the same text as an earlier one is not compiled again. `source` gives
    whatever else `f` follows from, if only this package's code is in it. The `moe` command then
    keeps the program on disk under that, and later needs no trace. With a plug-in it always traces,
    as nothing else shows what a plug-in depends on.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        source: Callable[[], Any] | None = None,
        *,
        donate: bool = False,
        outputs: Any = None,
        compiler_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._f, self._source = f, source
        self._options: Any = {"donate_argnums": (0,) * donate, "out_shardings": outputs}
        self._options["compiler_options"] = dict(compiler_options or {}) or None
        self._by_signature: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    def __call__(self, *arguments: Any) -> Any:
        flags = jax.config.values
        if flags["jax_disable_jit"] or flags["jax_debug_nans"]:  # Only `jit` honours these.
            return jax.jit(self._f, **self._options)(*arguments)
        return self.bound(*arguments)()

    def bound(self, *arguments: Any) -> Callable[[], Any]:
        """The compiled program with these arguments, not yet run."""
        leaves, trees = _flat(arguments)
        forms = ((a.shape, a.dtype, getattr(a, "sharding", None)) for own in leaves for a in own)
        signature = trees, tuple(forms), jax.sharding.get_mesh(), repr(jax.config.values)
        program = _recall(self._by_signature, signature, lambda: self._find(arguments, signature))
        return functools.partial(program, *leaves)

    def trace(self, *arguments: Any, mark: str = "") -> jax.stages.Traced:
        """It takes flat lists, so that a model's settings do not make equal programs differ."""
        leaves, trees = _flat(arguments)

        def flat(*leaves: list[Any]) -> Any:
            return self._f(*map(jax.tree.unflatten, trees, leaves))

        flat.__name__ = self._f.__name__ + mark
        return jax.jit(flat, **self._options).trace(*leaves)

    def _find(self, arguments: Any, signature: Any) -> jax.stages.Compiled:
        if not (self._source and _runs_only_known_code() and jax.process_count() == 1):
            return self._compile(arguments)
        facts = repr((self._f.__qualname__, self._source(), signature, _environment()))
        # A program from JAX's own cache loses its kernels if it is stored again. A new name misses.
        mark = f"_{uuid.uuid4().hex}"
        path = caches.cache_folder() / "programs" / hashlib.sha256(facts.encode()).hexdigest()
        return _recall(
            _compiled, path, lambda: _read(path) or _write(path, self._compile(arguments, mark))
        )

    def _compile(self, arguments: Any, mark: str = "") -> jax.stages.Compiled:
        text = (lowered := self.trace(*arguments, mark=mark).lower()).as_text().replace(mark, "")
        # The text names no Python function that is called, and later JAX omits large constants.
        if "callback" in text or "jax.const" in text:
            return lowered.compile()
        flags = repr(self._options["compiler_options"])
        places = [getattr(a, "sharding", None) for a in jax.tree.leaves(arguments)]
        key = hashlib.sha256(text.encode()).digest(), lowered.out_tree, jax.sharding.get_mesh()
        return _recall(_compiled, (*key, lowered.in_tree, *places, flags), lowered.compile)


def _runs_only_known_code() -> bool:
    """Whether this is the `moe` command, with no plug-in, and the source is as it was imported."""
    main = sys.modules["__main__"]
    is_ours = Path(getattr(main, "__file__", "")).name == "moe" or main.__package__ == __package__
    return is_ours and not has_plug_ins() and max(map(os.path.getctime, _sources())) < caches.LOADED


def _sources() -> list[Path]:
    return sorted(Path(__file__).parent.rglob("[!.]*.py"))


def _flat(arguments: Any) -> Any:
    return zip(*map(jax.tree.flatten, arguments), strict=True)


def _recall(table: collections.OrderedDict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    """It forgets the entry that was used longest ago."""
    table[key] = found = table.pop(key, None) or make()
    if len(table) > MAX_IN_MEMORY:
        table.popitem(last=False)
    return found


def _read(path: Path) -> jax.stages.Compiled | None:
    from jax.experimental import serialize_executable

    try:
        ids, code, *trees = pickle.loads(zlib.decompress(path.read_bytes()))  # It has a checksum.
        devices = [device for i in ids for device in jax.devices() if device.id == i]
        compiled = serialize_executable.deserialize_and_load(code, *trees, None, devices)  # type: ignore
        path.touch()
    except Exception:  # Whether it is absent or damaged, it is made again.
        return None
    return compiled


def _write(path: Path, compiled: jax.stages.Compiled) -> jax.stages.Compiled:
    from jax.experimental import serialize_executable

    devices = compiled.runtime_executable().local_devices()  # type: ignore[union-attr]
    with contextlib.suppress(OSError, NotImplementedError):  # Storing nothing costs only time.
        stored = [d.id for d in devices], *serialize_executable.serialize(compiled)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_bytes(zlib.compress(pickle.dumps(stored), 1))
        partial.replace(path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_ON_DISK]:
            old.unlink()
    return compiled


@functools.cache
def _environment() -> Any:
    """The package's source, the libraries, XLA's flags and the machine."""
    source = hashlib.sha256(b"\0".join(map(Path.read_bytes, _sources()))).hexdigest()
    versions = [importlib.metadata.version(n) for n in ("jax", "jaxlib", "flax", "optax", "numpy")]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    cpus = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    cpu = {line for line in cpus.splitlines() if line.startswith(("flags", "Features"))}
    devices = [(d.device_kind, d.client.platform_version) for d in jax.devices()]
    machine = sorted(cpu) or platform.node(), os.cpu_count(), devices
    return source, versions, platform.python_version(), flags, machine
