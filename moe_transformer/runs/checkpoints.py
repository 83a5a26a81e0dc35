"""checkpoints/STEP/, with the items `weights`, `optimizer` and perhaps `average`, through Orbax."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import os
import shutil
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
from etils import epath

from moe_transformer.data.cache import in_bucket
from moe_transformer.errors import TrainingError, UserError, is_disk_full
from moe_transformer.parameters import ADD_ON
from moe_transformer.runs.checksums import files_in, find_damage, is_listed, write_checksums
from moe_transformer.runs.deferred import Deferred, saving
from moe_transformer.runs.paths import absolute

CHECKPOINTS_FOLDER = "checkpoints"
TRAINED = "trained"
"""The item of a checkpoint that leaves its frozen weights to the latest that has `weights`."""
_ITEMS = "weights", TRAINED, "optimizer", "average"
_MANIFEST = "manifest.ocdbt"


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
    if in_bucket(run_dir):
        paths = [path for path in paths if _ocp().utils.is_checkpoint_finalized(path)]
    return sorted(int(path.name) for path in paths)


def has_item(run_dir: Path, step: int, item: str) -> bool:
    """Or should have: one that was lost must not pass for one that was never saved."""
    return (_folder(run_dir, step) / item).exists() or is_listed(_folder(run_dir, step), item)


def base_step(run_dir: Path, step: int) -> int:
    """That of the checkpoint which has this one's frozen weights: itself, unless under LoRA."""
    if not has_item(run_dir, step, TRAINED):
        return step
    if whole := [s for s in saved_steps(run_dir) if s < step and has_item(run_dir, s, "weights")]:
        return whole[-1]
    cause = "its frozen weights are in an earlier checkpoint, which is gone"
    raise DamagedCheckpoint(_folder(run_dir, step), cause)


def stored_form(run_dir: Path, step: int, item: str, *, checked: bool = False) -> Any:
    """The item's tree of shapes and dtypes."""
    if checked and (damage := find_damage(_folder(run_dir, step), item)):
        raise DamagedCheckpoint(_folder(run_dir, step), damage, is_proven=True)
    with _reader(run_dir, step):
        _mend_manifest(folder := _folder(run_dir, step) / item)
        return _ocp().PyTreeCheckpointHandler().metadata(epath.Path(folder)).tree


class Stored:
    """One item of a checkpoint, which must fit `layout`.

    Either may lack an array that has an `optional` key, or that is an `ADD_ON`.
    """

    def __init__(
        self, run_dir: Path, step: int, item: str, layout: Any, optional: Container[str] = ()
    ) -> None:
        places = [(step, item)]
        if item != "optimizer" and (base := base_step(run_dir, step)) != step:
            places = [(base, "weights"), (step, TRAINED), *places * (item != "weights")]
        self._run_dir = run_dir
        self._trees = {place: stored_form(run_dir, *place, checked=True) for place in places}
        self._homes = {keys: place for place, t in self._trees.items() for keys in _by_keys(t)}
        self.forms = {k: form for t in self._trees.values() for k, form in _by_keys(t).items()}
        stored, wanted, differences = self.forms, _by_keys(layout), []
        for keys in sorted(stored | wanted):
            a, b = (
                tuple(own[keys].shape) if keys in own else "nothing" for own in (stored, wanted)
            )
            may_lack = any(key in optional or ADD_ON.search(key) for key in keys)
            if a != b and not (may_lack and "nothing" in (a, b)):
                differences.append(f"  {'/'.join(keys)}: stored {a}, needed {b}")
        if differences:
            shown = "\n".join(differences[:5] + ["  ..."] * (len(differences) > 5))
            raise UserError(f"the checkpoint of step {step} does not fit these settings:\n{shown}")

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
            found = _by_keys(checkpointer.restore(_folder(self._run_dir, step), args)[item])
        return {keys: found[keys] for keys in wanted}


def restore(run_dir: Path, step: int, item: str, layout: Any, optional: Container[str] = ()) -> Any:
    return Stored(run_dir, step, item, layout, optional).restore(layout)


def copy_checkpoint(run_dir: Path, step: int, to: Path) -> None:
    """File by file, as either side may be a bucket."""
    if (base := base_step(run_dir, step)) != step:
        copy_checkpoint(run_dir, base, to)
    source = _folder(run_dir, step)
    # In a bucket, the commit file makes it a checkpoint, so that goes last.
    for file in sorted(files_in(source), key=lambda file: file.name == "commit_success.txt"):
        target = _folder(to, step).joinpath(*file.relative_to(source).parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as reading, target.open("wb") as writing:
            shutil.copyfileobj(reading, writing)


def _mend_manifest(item: Path) -> None:
    """Under a path with `[` in it, release 1 saved each process's arrays, and never joined them."""
    if not (item / _MANIFEST).exists() and (item / "ocdbt.process_0" / _MANIFEST).exists():
        import tensorstore

        merge = _ocp().type_handlers.merge_ocdbt_per_process_files
        context = tensorstore.Context({"cache_pool#ocdbt": {}})
        merging = merge(epath.Path(item), context, use_zarr3=False)
        with ThreadPoolExecutor(1) as pool:  # A notebook's own thread has an event loop already.
            pool.submit(asyncio.run, merging).result()


def _folder(run_dir: Path, step: int) -> Path:
    return absolute(run_dir / CHECKPOINTS_FOLDER / str(step))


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

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = {*sorted(c.step for c in checkpoints)[-self.newest :], self.best, self.base}
        for step in [c.step for c in checkpoints if c.step in kept]:
            with contextlib.suppress(DamagedCheckpoint):
                kept.add(base_step(self.run_dir, step))
        return [checkpoint.step in kept for checkpoint in checkpoints]


def require_storable(run_dir: Path) -> None:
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
        options = _ocp().CheckpointManagerOptions(
            preservation_policy=self._kept,
            cleanup_tmp_directories=True,
            async_options=_ocp().options.AsyncOptions(post_finalization_callback=self._seal),
        )
        return _ocp().CheckpointManager(absolute(self._folder), options=options)

    def save(
        self, step: int, items: Mapping[str, Any], best: int | None = None, base: int | None = None
    ) -> None:
        """The checkpoints of the steps `best` and `base` stay, however old."""
        self._kept.best, self._kept.base = best, base
        args = {name: _save_args(tree) for name, tree in items.items() if tree}
        with self._saving():
            self._manager.wait_until_finished()
            self._step, self._items = step, list(args)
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


def _save_args(tree: Any) -> Any:
    is_deferred = isinstance(next(iter(jax.tree.leaves(tree)), None), Deferred)
    return saving(tree) if is_deferred else _ocp().args.StandardSave(tree)


def _ocp() -> Any:
    """Orbax is slow to import, and a new run needs it only at its first save."""
    return importlib.import_module("orbax.checkpoint")


def _keys(path: Sequence[Any]) -> tuple[str, ...]:
    """The same for a named tuple and for the dict that Orbax stores in its place."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _by_keys(tree: Any) -> dict[tuple[str, ...], Any]:
    return {_keys(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
