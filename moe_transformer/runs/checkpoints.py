"""checkpoints/STEP/, with the items `weights`, `optimizer` and perhaps `average`, through Orbax."""

import asyncio
import contextlib
import dataclasses
import functools
import glob
import hashlib
import importlib
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from etils import epath

from moe_transformer.core.caches import cache_folder
from moe_transformer.core.errors import TrainingError, UserError, is_disk_full
from moe_transformer.core.parameters import ADD_ON
from moe_transformer.distributed import cluster
from moe_transformer.runs.checksums import find_damage, is_listed, sum_own_files, write_checksums
from moe_transformer.runs.deferred import saving
from moe_transformer.storage.listings import files_in
from moe_transformer.storage.paths import absolute, is_remote
from moe_transformer.storage.writing import copy_file

CHECKPOINTS_FOLDER = "checkpoints"
TRAINED = "trained"
"""The item of a checkpoint that leaves its frozen weights to the latest that has `weights`."""
_ITEMS = "weights", TRAINED, "optimizer", "average"
_MANIFEST = "manifest.ocdbt"
Keys = tuple[str, ...]
"""The way to an array in a tree. That of a weight is its path alone."""


class DamagedCheckpoint(UserError):
    """`fault` says which, and what went wrong. It `is_proven` if a checksum shows it."""

    def __init__(self, folder: Path, cause: str, *, is_proven: bool = False) -> None:
        self.fault = fault = f"the checkpoint {folder} cannot be read ({cause})"
        self.is_proven = is_proven
        super().__init__(
            f"{fault}. If a file in it is missing or damaged, choose an earlier one with --step, "
            "or move this one away to resume."
        )


def saved_steps(run_dir: Path) -> list[int]:
    """A save in progress has a longer name, or in a bucket lacks Orbax's commit file."""
    paths = [path for path in (run_dir / CHECKPOINTS_FOLDER).glob("*") if path.name.isdecimal()]
    if is_remote(run_dir):
        paths = [path for path in paths if _ocp().utils.is_checkpoint_finalized(str(path))]
    return sorted(int(path.name) for path in paths)


def has_item(run_dir: Path, step: int, item: str) -> bool:
    """Or should have: one that was lost must not pass for one that was never saved."""
    return (_folder(run_dir, step) / item).exists() or is_listed(_folder(run_dir, step), item)


def base_step(run_dir: Path, step: int) -> int:
    """That of the checkpoint which has this one's frozen weights: itself, unless under LoRA."""
    if not has_item(run_dir, step, TRAINED):
        return step
    for earlier in reversed(saved_steps(run_dir)):
        if earlier < step and has_item(run_dir, earlier, "weights"):
            return earlier
    cause = "its frozen weights are in an earlier checkpoint, which is gone"
    raise DamagedCheckpoint(_folder(run_dir, step), cause)


def stored_form(run_dir: Path, step: int, item: str, *, checked: bool = False) -> Any:
    """The item's tree of shapes and dtypes."""
    if checked and (damage := find_damage(_folder(run_dir, step), item)):
        raise DamagedCheckpoint(_folder(run_dir, step), damage, is_proven=True)
    with _reader(run_dir, step):
        _mend_manifest(folder := _folder(run_dir, step) / item)
        return _ocp().PyTreeCheckpointHandler().metadata(epath.Path(_for_orbax(folder))).tree


def require_forms(
    forms: Mapping[Keys, Any], layout: Any, optional: Container[str], what: str
) -> None:
    """Refuses arrays of other shapes than those of `layout`.

    Either side may lack an array that has an `optional` key, or that is an `ADD_ON`.
    """
    wanted, differences = _by_keys(layout), []
    for keys in sorted({*forms, *wanted}):
        a, b = (tuple(own[keys].shape) if keys in own else "nothing" for own in (forms, wanted))
        may_lack = any(key in optional or ADD_ON.search(key) for key in keys)
        if a != b and not (may_lack and "nothing" in (a, b)):
            differences.append(f"  {'/'.join(keys)}: stored {a}, needed {b}")
    if differences:
        shown = "\n".join(differences[:5] + ["  ..."] * (len(differences) > 5))
        raise UserError(f"{what} does not fit these settings:\n{shown}")


class Stored:
    """One item of a checkpoint. Unless told otherwise, opening it checks its files' checksums."""

    def __init__(self, run_dir: Path, step: int, item: str, *, checked: bool = True) -> None:
        places = [(step, item)]
        if item != "optimizer" and (base := base_step(run_dir, step)) != step:
            places = [(base, "weights"), (step, TRAINED), *places * (item != "weights")]
        self._run_dir, self.name = run_dir, f"the checkpoint of step {step}"
        self._trees = {place: stored_form(run_dir, *place, checked=checked) for place in places}
        self._homes = {keys: place for place, t in self._trees.items() for keys in _by_keys(t)}
        self.forms = {k: form for t in self._trees.values() for k, form in _by_keys(t).items()}
        """The shape and the dtype of each array."""

    def read(self, keys: Keys) -> np.ndarray:
        """One array, in the host's memory and as it is stored."""
        form, place = self.forms[keys], self._homes[keys]
        like = np.broadcast_to(np.zeros((), form.dtype), form.shape)
        return np.asarray(self._read(*place, self._trees[place], {keys: like})[keys])

    def restore(self, layout: Any) -> Any:
        """Any of its arrays, on whatever mesh `layout` names. One that is absent stays a shape."""
        wanted, found = _by_keys(layout), dict[Any, Any]()
        for (step, item), tree in self._trees.items():
            own = {k: like for k, like in wanted.items() if self._homes.get(k) == (step, item)}
            found |= self._read(step, item, tree, own) if own else {}
        return jax.tree.map_with_path(lambda path, leaf: found.get(_keys(path), leaf), layout)

    def _read(self, step: int, item: str, tree: Any, wanted: dict[Any, Any]) -> dict[Any, Any]:
        target = jax.tree.map_with_path(lambda p, _: wanted.get(_keys(p), _ocp().PLACEHOLDER), tree)
        with _reader(self._run_dir, step) as checkpointer:
            how = _ocp().checkpoint_utils.construct_restore_args(target)
            args = _ocp().args.Composite(
                **{item: _ocp().args.PyTreeRestore(target, restore_args=how)}
            )
            found = _by_keys(
                checkpointer.restore(_for_orbax(_folder(self._run_dir, step)), args)[item]
            )
        return {keys: found[keys] for keys in wanted}


def restore(run_dir: Path, step: int, item: str, layout: Any, optional: Container[str] = ()) -> Any:
    stored = Stored(run_dir, step, item)
    require_forms(stored.forms, layout, optional, stored.name)
    return stored.restore(layout)


def copy_checkpoint(run_dir: Path, step: int, to: Path, *, weights_only: bool = False) -> None:
    """With `weights_only`, it leaves the optimizer out, and shares the files' space if it can."""
    if (base := base_step(run_dir, step)) != step:
        copy_checkpoint(run_dir, base, to, weights_only=weights_only)
    source = _folder(run_dir, step)
    # In a bucket, the commit file makes it a checkpoint, so that goes last.
    for file in sorted(files_in(source), key=lambda file: file.name == "commit_success.txt"):
        parts = file.relative_to(source).parts
        if not (weights_only and parts[0] == "optimizer"):
            copy_file(file, _folder(to, step).joinpath(*parts), may_link=weights_only)


def _mend_manifest(item: Path) -> None:
    """Under a path with `[` in it, release 1 saved each process's arrays, and never joined them."""
    if not (item / _MANIFEST).exists() and (item / "ocdbt.process_0" / _MANIFEST).exists():
        import tensorstore

        merge = _ocp().type_handlers.merge_ocdbt_per_process_files
        context = tensorstore.Context({"cache_pool#ocdbt": {}})
        merging = merge(epath.Path(_for_orbax(item)), context, use_zarr3=False)
        with ThreadPoolExecutor(1) as pool:  # A notebook's own thread has an event loop already.
            pool.submit(asyncio.run, merging).result()


def _folder(run_dir: Path, step: int) -> Path:
    return absolute(run_dir / CHECKPOINTS_FOLDER / str(step))


def _for_orbax(folder: Path) -> str:
    """Orbax takes a `[` or `*` in a path for a pattern, and then finds nothing that it has written.

    So it gets such a folder by way of a link with a plain name.
    """
    if not glob.has_magic(path := str(absolute(folder))):
        return path
    link = cache_folder().absolute() / "links" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    link.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(path)
    return str(link)


@contextlib.contextmanager
def _reader(run_dir: Path, step: int) -> Iterator[Any]:
    handlers = _ocp().handlers.create_default_handler_registry(
        **{name: _ocp().PyTreeCheckpointHandler() for name in _ITEMS}
    )
    handler = _ocp().CompositeCheckpointHandler(handler_registry=handlers)
    with _ocp().Checkpointer(handler) as checkpointer:
        try:
            yield checkpointer
        except Exception as error:  # Orbax reports a damaged file by many types, this one too.
            if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
                raise UserError(
                    f"the checkpoint of step {step} does not fit in memory on this mesh. "
                    "Shard it over more devices, as with --mesh fsdp=N or expert=N."
                ) from error
            raise DamagedCheckpoint(_folder(run_dir, step), _cause(error)) from error


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


@dataclasses.dataclass
class _Kept:
    """Orbax's `PreservationPolicy`: the newest so many, the best, and their frozen weights."""

    run_dir: Path
    newest: int
    best: int | None = None
    base: int | None = None
    is_whole: dict[int, bool] = dataclasses.field(default_factory=dict)
    """By step, whether it holds its own frozen weights. Each is looked up only once."""

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = sorted(checkpoint.step for checkpoint in checkpoints)
        kept, latest_whole = {*steps[-self.newest :], self.best, self.base}, None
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

    def __init__(self, run_dir: Path, keep: int) -> None:
        require_storable(run_dir)
        self._folder, self._step = run_dir / CHECKPOINTS_FOLDER, 0
        self._kept = _Kept(run_dir, keep)

    @functools.cached_property
    def _manager(self) -> Any:
        # Orbax would give a save 20 minutes, and a whole import is one save.
        background = _ocp().options.AsyncOptions(
            timeout_secs=cluster.PATIENCE_SECONDS, post_finalization_callback=self._seal
        )
        options = _ocp().CheckpointManagerOptions(
            preservation_policy=self._kept,
            cleanup_tmp_directories=True,
            async_options=background,
        )
        handlers = _ocp().handlers.DefaultCheckpointHandlerRegistry()
        for item in _ITEMS:
            handlers.add(item, _ocp().args.PyTreeSave, _summing_handler()())
        return _ocp().CheckpointManager(
            _for_orbax(self._folder), options=options, handler_registry=handlers
        )

    def save(
        self, step: int, items: Mapping[str, Any], best: int | None = None, base: int | None = None
    ) -> None:
        """The checkpoints of the steps `best` and `base` stay, however old."""
        self._kept.best, self._kept.base = best, base
        args = {name: saving(tree) for name, tree in items.items() if tree}
        with self._saving():
            self._folder.mkdir(parents=True, exist_ok=True)
            _for_orbax(self._folder)  # The cache, with its link, may have been deleted.
            self._manager.wait_until_finished()
            self._step, self._items = step, list(args)
            self._kept.is_whole[step] = TRAINED not in args
            if not self._manager.save(step, args=_ocp().args.Composite(**args), force=True):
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
            cause = "the disk is full" if is_disk_full(error) else _cause(error)
            raise TrainingError(
                f"the checkpoint of step {self._step} was not saved: {cause}. Earlier ones are "
                "kept, and the same command resumes from the newest."
            ) from error


@functools.cache
def _summing_handler() -> Any:
    ocp = _ocp()

    class SummingHandler(ocp.PyTreeCheckpointHandler):  # type: ignore[name-defined]
        """Has each process sum the files that it wrote, in the background and before the commit."""

        @classmethod
        def typestr(cls) -> str:
            return ocp.PyTreeCheckpointHandler.typestr()

        async def async_save(self, directory: Path, *args: Any, **options: Any) -> list[Any]:
            writes = await super().async_save(directory, *args, **options)
            return [ocp.future.ChainedFuture(writes, lambda: sum_own_files(directory))]

    return SummingHandler


def _ocp() -> Any:
    """Orbax is slow to import, and a new run needs it only at its first save."""
    return importlib.import_module("orbax.checkpoint")


def _keys(path: Sequence[Any]) -> Keys:
    """The same for a named tuple and for the dict that Orbax stores in its place."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _by_keys(tree: Any) -> dict[Keys, Any]:
    return {_keys(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
