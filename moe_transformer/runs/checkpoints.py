"""checkpoints/STEP/, with the items `weights`, `optimizer` and perhaps `average`, through Orbax."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from moe_transformer.config import Experiment
from moe_transformer.data.cache import in_bucket
from moe_transformer.errors import TrainingError, UserError, is_disk_full
from moe_transformer.runs.paths import absolute

CHECKPOINTS_FOLDER = "checkpoints"


class DamagedCheckpoint(UserError):
    """`fault` says which, and what went wrong."""

    def __init__(self, fault: str) -> None:
        self.fault = fault
        super().__init__(
            f"{fault}. If a file in it is missing or damaged, choose an earlier one with --step, "
            "or move this one away to resume."
        )


def saved_steps(run_dir: Path) -> list[int]:
    """A save in progress has a longer name, or in a bucket lacks Orbax's commit file."""
    paths = [path for path in (run_dir / CHECKPOINTS_FOLDER).glob("*") if path.name.isdecimal()]
    if in_bucket(run_dir):
        paths = [path for path in paths if ocp.utils.is_checkpoint_finalized(path)]
    return sorted(int(path.name) for path in paths)


def has_item(run_dir: Path, step: int, item: str) -> bool:
    return (_folder(run_dir, step) / item).exists()


def require_fit(run_dir: Path, step: int, item: str, layout: Any) -> None:
    with _reader(run_dir, step) as checkpointer:
        stored = checkpointer.metadata(_folder(run_dir, step)).item_metadata[item].tree
    if differences := _differences(_shapes(stored), _shapes(layout)):
        shown = "\n".join(differences[:5] + ["  ..."] * (len(differences) > 5))
        raise UserError(f"the checkpoint of step {step} does not fit these settings:\n{shown}")


def restore(run_dir: Path, step: int, item: str, layout: Any) -> Any:
    """One item, as the tree of `jax.ShapeDtypeStruct`s in `layout`, on whatever mesh they name."""
    require_fit(run_dir, step, item, layout)
    with _reader(run_dir, step) as checkpointer:
        args = ocp.args.Composite(**{item: ocp.args.StandardRestore(layout)})
        return checkpointer.restore(_folder(run_dir, step), args)[item]


def restore_for_use(run_dir: Path, step: int, config: Experiment, layout: Any) -> Any:
    """The weights or, under `train.ema_decay`, their moving average if that step has one."""
    is_averaged = config.train.ema_decay and has_item(run_dir, step, "average")
    return restore(run_dir, step, "average" if is_averaged else "weights", layout)


def copy_checkpoint(run_dir: Path, step: int, to: Path) -> None:
    """File by file, as either side may be a bucket."""

    def copy(source: Path, target: Path) -> None:
        if source.is_dir():
            target.mkdir(parents=True, exist_ok=True)
            for child in source.iterdir():
                copy(child, target / child.name)
        else:
            with source.open("rb") as reading, target.open("wb") as writing:
                shutil.copyfileobj(reading, writing)

    copy(_folder(run_dir, step), _folder(to, step))


def _folder(run_dir: Path, step: int) -> Path:
    return absolute(run_dir / CHECKPOINTS_FOLDER / str(step))


@contextlib.contextmanager
def _reader(run_dir: Path, step: int) -> Iterator[Any]:
    handlers = ocp.handlers.create_default_handler_registry(
        **{name: ocp.StandardCheckpointHandler() for name in ("weights", "optimizer", "average")}
    )
    handler = ocp.CompositeCheckpointHandler(handler_registry=handlers)
    with ocp.Checkpointer(handler) as checkpointer:
        try:
            yield checkpointer
        except Exception as error:  # Orbax reports a damaged file by many types, this one too.
            if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
                raise UserError(
                    f"the checkpoint of step {step} does not fit in memory on this mesh. "
                    "Cut it over more devices, as with --mesh fsdp=N or expert=N."
                ) from error
            fault = f"the checkpoint {_folder(run_dir, step)} cannot be read ({_cause(error)})"
            raise DamagedCheckpoint(fault) from error


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


@dataclasses.dataclass
class _Kept:
    """Orbax's `PreservationPolicy`: the newest so many, and one more."""

    newest: int
    best: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = {*sorted(c.step for c in checkpoints)[-self.newest :], self.best}
        return [checkpoint.step in kept for checkpoint in checkpoints]


class CheckpointWriter:
    """Saves in the background, and deletes an old checkpoint only once a new one is whole."""

    def __init__(self, run_dir: Path, keep: int) -> None:
        self._kept, self._step = _Kept(keep), 0
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._kept, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(
            absolute(run_dir / CHECKPOINTS_FOLDER), options=options
        )

    def save(self, step: int, items: Mapping[str, Any], best: int | None = None) -> None:
        """The checkpoint of the step `best` stays, however old."""
        self._kept.best = best
        args = {name: ocp.args.StandardSave(tree) for name, tree in items.items() if tree}
        with self._saving():
            self._manager.wait_until_finished()
            self._step = step
            if not self._manager.save(step, args=ocp.args.Composite(**args), force=True):
                raise RuntimeError("Orbax declined it")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._saving():
            self._manager.wait_until_finished()
            self._manager.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Of many types, as in reading.
            cause = "the disk is full" if is_disk_full(error) else _cause(error)
            raise TrainingError(
                f"the checkpoint of step {self._step} was not saved: {cause}. Earlier ones are "
                "kept, and the same command resumes from the newest."
            ) from error


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): tuple(leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    return [
        f"  {path}: stored {stored.get(path, 'nothing')}, needed {wanted.get(path, 'nothing')}"
        for path in sorted({*stored, *wanted})
        if stored.get(path) != wanted.get(path)
    ]
