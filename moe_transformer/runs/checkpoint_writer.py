"""Saves checkpoints through Orbax, in the background, and deletes the old ones."""

import asyncio
import contextlib
import dataclasses
import functools
import glob
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from moe_transformer.core.errors import TrainingError, UserError, is_disk_full
from moe_transformer.core.progress import progress
from moe_transformer.distributed import cluster
from moe_transformer.models.by_layer import BATCH_BYTES
from moe_transformer.models.stacked_arrays import slicer
from moe_transformer.runs.checkpoints import (
    BATCHES,
    CHECKPOINTS_FOLDER,
    TRAINED,
    cause_of,
    for_orbax,
    has_item,
    orbax,
)
from moe_transformer.runs.checksums import sum_own_files, write_checksums
from moe_transformer.runs.deferred import Deferred
from moe_transformer.storage.paths import absolute, is_remote

_ITEMS = "weights", TRAINED, "optimizer", "average", BATCHES
_MANIFEST = "manifest.ocdbt"
_CHUNK_BYTES = 2**25
_TURNS = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
"""Orbax starts a checkpoint's items together, in a fixed order, and a lock serves them in that."""


@dataclasses.dataclass(frozen=True)
class LayerOf:
    """In a tree to be saved, one layer of a stacked array."""

    stacked: jax.Array
    repeat: int


@dataclasses.dataclass
class _Kept:
    """Orbax's `PreservationPolicy`: the newest so many, the best, and their frozen weights."""

    run_dir: Path
    newest: int
    keeps_start: bool = False
    best: int | None = None
    base: int | None = None
    is_whole: dict[int, bool] = dataclasses.field(default_factory=dict)
    """By step, whether it holds its own frozen weights. Each is looked up only once."""

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = sorted(checkpoint.step for checkpoint in checkpoints)
        kept, latest_whole = {*steps[-self.newest :], self.best, self.base}, None
        if self.keeps_start:
            kept.add(0)
        for step in steps:
            if step not in self.is_whole:
                self.is_whole[step] = not has_item(self.run_dir, step, TRAINED)
            if self.is_whole[step]:
                latest_whole = step
            elif step in kept:
                kept.add(latest_whole)
        return [checkpoint.step in kept for checkpoint in checkpoints]


def require_storable(run_dir: Path) -> None:
    if is_remote(run_dir) and glob.has_magic(str(run_dir)):
        raise UserError(f"{run_dir} has a *, ? or [, which Orbax takes for a pattern. Rename it.")
    if os.sep == "/" and "\\" in str(absolute(run_dir)):
        raise UserError(
            f"{absolute(run_dir)} has a backslash, which the checkpoints' store takes for a slash. "
            "Use a folder without one."
        )


class CheckpointWriter:
    """Saves in the background, and deletes an old checkpoint only once a new one is complete."""

    def __init__(self, run_dir: Path, keep: int, *, keeps_start: bool = False) -> None:
        require_storable(run_dir)
        self._folder, self._step = run_dir / CHECKPOINTS_FOLDER, 0
        self._kept = _Kept(run_dir, keep, keeps_start)

    @functools.cached_property
    def _manager(self) -> Any:
        # Orbax would give a save 20 minutes, and a whole import is one save.
        background = orbax().options.AsyncOptions(
            timeout_secs=cluster.PATIENCE_SECONDS, post_finalization_callback=self._seal
        )
        options = orbax().CheckpointManagerOptions(
            preservation_policy=self._kept,
            cleanup_tmp_directories=True,
            async_options=background,
        )
        handlers = orbax().handlers.DefaultCheckpointHandlerRegistry()
        for item in _ITEMS:
            handlers.add(item, orbax().args.PyTreeSave, _handler())
        return orbax().CheckpointManager(
            for_orbax(self._folder), options=options, handler_registry=handlers
        )

    def save(
        self, step: int, items: Mapping[str, Any], best: int | None = None, base: int | None = None
    ) -> None:
        """The checkpoints of the steps `best` and `base` stay, however old."""
        self._kept.best, self._kept.base = best, base
        args = {name: _save_args(tree) for name, tree in items.items() if tree}
        with self._saving():
            self._folder.mkdir(parents=True, exist_ok=True)
            for_orbax(self._folder)  # A cleaner of temporary files may have deleted its link.
            self._manager.wait_until_finished()
            self._step, self._items = step, list(args)
            self._kept.is_whole[step] = TRAINED not in args
            if not self._manager.save(step, args=orbax().args.Composite(**args), force=True):
                raise RuntimeError("Orbax declined it")

    def _seal(self) -> None:
        """Orbax calls it on the leader once all is written. An error keeps it from committing."""
        folder = next(self._folder.glob(f"{self._step}.*"), self._folder / str(self._step))
        for item in self._items:
            if not (folder / item / _MANIFEST).exists():
                raise OSError(f"{item} has no {_MANIFEST}")
        write_checksums(folder)

    def wait(self) -> None:
        if "_manager" in vars(self):
            with self._saving():
                self._manager.wait_until_finished()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.wait()
        if "_manager" in vars(self):
            self._manager.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except UserError:  # From the source of a `Deferred`.
            raise
        except Exception as error:  # Of many types, as in reading.
            cause = "the disk is full" if is_disk_full(error) else cause_of(error)
            raise TrainingError(
                f"the checkpoint of step {self._step} was not saved: {cause}. Earlier ones are "
                "kept, and the same command resumes from the newest."
            ) from error


def _save_args(tree: Any) -> Any:
    chunked, usual = orbax().SaveArgs(chunk_byte_size=_CHUNK_BYTES), orbax().SaveArgs()
    each = jax.tree.map(lambda leaf: chunked if isinstance(leaf, Deferred) else usual, tree)
    return orbax().args.PyTreeSave(tree, save_args=each)


def _handler() -> Any:
    """Returns Orbax's handler of trees, which here also takes a `Deferred` and a `LayerOf`."""
    ocp = orbax()

    class OneAtATime(ocp.type_handlers.NumpyHandler):  # type: ignore[name-defined]
        async def _background_serialize(
            self, values: Sequence[Deferred], infos: Sequence[Any], args: Any = None
        ) -> None:
            with progress("writing", "B", total=sum(value.nbytes for value in values)) as bar:
                for value, info, arg in zip(values, infos, args, strict=True):
                    await super()._background_serialize([value.read()], [info], [arg])
                    bar.update(value.nbytes)

    class FewLayersAtATime(ocp.type_handlers.ArrayHandler):  # type: ignore[name-defined]
        """Sends a few slices to the host before it cuts the next, so a device holds only those."""

        def typestr(self) -> str:
            return "np.ndarray"  # Under its own, Orbax would want notes that only it can write.

        def memory_size(self, values: Sequence[LayerOf]) -> list[tuple[int, int]]:
            sizes = super().memory_size([value.stacked for value in values])
            return [
                (w // len(v.stacked), r // len(v.stacked))
                for (w, r), v in zip(sizes, values, strict=True)
            ]

        async def serialize(
            self, values: Sequence[LayerOf], infos: Sequence[Any], args: Any = None
        ) -> list[Any]:
            writes, slices, start = [], list[jax.Array](), 0
            for stop, value in enumerate(values, 1):
                layer = slicer(value.stacked.sharding)(value.stacked, np.int32(value.repeat))
                slices.append(layer.block_until_ready())  # Two at once can deadlock a CPU mesh.
                if stop == len(values) or sum(part.nbytes for part in slices) >= BATCH_BYTES:
                    own = _with_own_limiter(infos[start:stop])
                    writes += await super().serialize(slices, own, args[start:stop])
                    slices, start = [], stop
            return writes

    class Summing(ocp.PyTreeCheckpointHandler):  # type: ignore[name-defined]
        """Has each process sum the files that it wrote, in the background and before the commit."""

        @classmethod
        def typestr(cls) -> str:
            return ocp.PyTreeCheckpointHandler.typestr()

        async def async_save(self, directory: Path, *args: Any, **options: Any) -> list[Any]:
            # Cutting a layer out of stages is a collective, so every process needs the same order.
            async with _TURNS.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                writes = await super().async_save(directory, *args, **options)
            return [ocp.future.ChainedFuture(writes, lambda: sum_own_files(directory))]

    usual = ocp.type_handlers.get_type_handler
    types = ocp.type_handlers.create_type_handler_registry((jax.Array, usual(jax.Array)))
    for kind, handler in (
        (LayerOf, FewLayersAtATime(enable_write_sharding_file=False)),
        (Deferred, OneAtATime(deepcopy_host_arrays=False)),
        (np.ndarray, usual(np.ndarray)),
    ):
        types.add(kind, handler, override=True, ignore_warnings=True)
    # zstd saves a fifth of the bytes at most, and would take most of the time to load.
    # XLA has at most 64 GB of pinned host memory, which one process's state can exceed.
    return Summing(
        type_handler_registry=types, use_compression=False, enable_pinned_host_transfer=False
    )


def _with_own_limiter(infos: Sequence[Any]) -> list[Any]:
    """Each `serialize` writes on a thread of its own, and Orbax's limiter is not thread-safe."""
    shared = infos[0].byte_limiter
    own = type(shared)(shared.max_bytes)
    return [info.replace(byte_limiter=own) for info in infos]
