"""checkpoints/STEP/, with the items `weights` and `optimizer`, through Orbax."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from moe_transformer.data.cache import in_bucket
from moe_transformer.errors import TrainingError, UserError
from moe_transformer.runs.paths import absolute

CHECKPOINTS_FOLDER = "checkpoints"


def saved_steps(run_dir: Path) -> list[int]:
    """A save in progress has a longer name, or in a bucket lacks Orbax's commit file."""
    paths = [path for path in (run_dir / CHECKPOINTS_FOLDER).glob("*") if path.name.isdecimal()]
    if in_bucket(run_dir):
        paths = [path for path in paths if ocp.utils.is_checkpoint_finalized(path)]
    return sorted(int(path.name) for path in paths)


def restore(run_dir: Path, step: int, item: str, layout: Any) -> Any:
    """One item, as the tree of `jax.ShapeDtypeStruct`s in `layout`, on whatever mesh they name."""
    path = absolute(run_dir / CHECKPOINTS_FOLDER / str(step))
    handlers = ocp.handlers.create_default_handler_registry(
        **{name: ocp.StandardCheckpointHandler() for name in ("weights", "optimizer")}
    )
    handler = ocp.CompositeCheckpointHandler(handler_registry=handlers)
    with ocp.Checkpointer(handler) as checkpointer:
        try:
            stored = checkpointer.metadata(path).item_metadata[item].tree
            if not (differences := _differences(_shapes(stored), _shapes(layout))):
                args = ocp.args.Composite(**{item: ocp.args.StandardRestore(layout)})
                return checkpointer.restore(path, args)[item]
        except Exception as error:  # Orbax reports a damaged file by many types, this one too.
            if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
                raise UserError(
                    f"the checkpoint of step {step} does not fit in memory on this mesh. "
                    "Cut it over more devices, as with --mesh fsdp=N or expert=N."
                ) from error
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            raise UserError(
                f"the checkpoint {path} cannot be read ({cause}). If a file in it is missing or "
                "damaged, choose an earlier one with --step, or move this one away to resume."
            ) from error
    shown = "\n".join(differences[:5] + ["  ..."] * (len(differences) > 5))
    raise UserError(f"the checkpoint of step {step} does not fit these settings:\n{shown}")


class CheckpointWriter:
    """Saves in the background, and deletes an old checkpoint only once a new one is whole."""

    def __init__(self, run_dir: Path, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(
            absolute(run_dir / CHECKPOINTS_FOLDER), options=options
        )

    def save(self, step: int, items: Mapping[str, Any]) -> None:
        args = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        if not self._manager.save(step, args=ocp.args.Composite(**args), force=True):
            raise TrainingError(f"the checkpoint of step {step} was not saved.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._manager.wait_until_finished()
        self._manager.close()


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
