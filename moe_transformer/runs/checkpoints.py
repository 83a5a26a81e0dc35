"""Reads checkpoints/STEP/, with the items `weights`, `optimizer` and perhaps `average`."""

import contextlib
import functools
import glob
import hashlib
import importlib
import os
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import ADD_ON
from moe_transformer.models.by_layer import Keys, by_keys, keys_of
from moe_transformer.runs.checksums import find_damage, is_listed
from moe_transformer.runs.migrations import readable_item
from moe_transformer.storage.listings import files_in
from moe_transformer.storage.paths import absolute, is_remote
from moe_transformer.storage.writing import copy_file

CHECKPOINTS_FOLDER = "checkpoints"
TRAINED = "trained"
"""The item of a checkpoint that leaves its frozen weights to the latest that has `weights`."""
BATCHES = "batches"
"""The item of a run whose batches depend on its weights, such as a rollout that is still in use."""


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
        paths = [path for path in paths if orbax().utils.is_checkpoint_finalized(str(path))]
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
    with ThreadPoolExecutor(1) as meanwhile:
        meanwhile.submit(orbax)
        if checked and (damage := find_damage(_folder(run_dir, step), item)):
            raise DamagedCheckpoint(_folder(run_dir, step), damage, is_proven=True)
    with _reading(run_dir, step, item, orbax().PyTreeCheckpointHandler()) as (handler, folder):
        return handler.metadata(folder).tree


def require_forms(
    forms: Mapping[Keys, Any], layout: Any, optional: Container[str], what: str
) -> None:
    """Refuses arrays of other shapes than those of `layout`.

    Either side may lack an array that has an `optional` key, or that is an `ADD_ON`.
    """
    wanted, differences = by_keys(layout), []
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
        if item in ("weights", "average") and (base := base_step(run_dir, step)) != step:
            places = [(base, "weights"), (step, TRAINED), *places * (item != "weights")]
        self._run_dir, self.name = run_dir, f"the checkpoint of step {step}"
        self._trees = {place: stored_form(run_dir, *place, checked=checked) for place in places}
        self._homes = {keys: place for place, t in self._trees.items() for keys in by_keys(t)}
        self.forms = {k: form for t in self._trees.values() for k, form in by_keys(t).items()}
        """The shape and the dtype of each array."""

    def read(self, keys: Keys) -> np.ndarray:
        """Returns one array, in the host's memory and as it is stored."""
        form = self.forms[keys]
        self.read_into({keys: (array := np.empty(form.shape, form.dtype))})
        return array

    def read_into(self, arrays: Mapping[Keys, np.ndarray]) -> None:
        """Fills these arrays of the host's, and holds only a few others at a time."""
        from moe_transformer.runs.host_reading import Into, filling_handler

        def into(target: Any) -> Any:
            return jax.tree.map(lambda array: Into(out=array), target)

        self._restore(arrays, into, filling_handler)

    def restore(self, shapes: Mapping[Keys, Any]) -> dict[Keys, Any]:
        """Returns those of these arrays that it has, on whatever mesh `shapes` name."""
        restore_args = orbax().checkpoint_utils.construct_restore_args
        return self._restore(shapes, restore_args, orbax().PyTreeCheckpointHandler)

    def _restore(
        self,
        shapes: Mapping[Keys, Any],
        restore_args: Callable[[Any], Any],
        make_handler: Callable[[], Any],
    ) -> dict[Keys, Any]:
        ocp, arrays = orbax(), dict[Keys, Any]()
        for place, tree in self._trees.items():
            if not (
                wanted := {k: like for k, like in shapes.items() if self._homes.get(k) == place}
            ):
                continue
            paths, structure = jax.tree.flatten_with_path(tree)
            target = jax.tree.unflatten(
                structure, [wanted.get(keys_of(p), ocp.PLACEHOLDER) for p, _ in paths]
            )
            args = ocp.args.PyTreeRestore(target, restore_args=restore_args(target))
            with _reading(self._run_dir, *place, make_handler()) as (handler, folder):
                restored = by_keys(handler.restore(folder, args=args))
            arrays |= {keys: restored[keys] for keys in wanted}
        return arrays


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


def _folder(run_dir: Path, step: int) -> Path:
    return absolute(run_dir / CHECKPOINTS_FOLDER / str(step))


def for_orbax(folder: Path) -> str:
    """Orbax takes a `[` or `*` in a path for a pattern, and then finds nothing that it has written.

    So it gets such a folder by way of a link with a plain name.
    """
    path = str(absolute(folder))
    if is_remote(folder) or not glob.has_magic(path):
        return path
    link = Path(_links().name) / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    link.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(path)
    return str(link)


@functools.cache
def _links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="moe-links-")


@contextlib.contextmanager
def _reading(run_dir: Path, step: int, item: str, handler: Any) -> Iterator[tuple[Any, epath.Path]]:
    """Gives the handler, which it closes afterwards, and the item's folder."""
    with contextlib.closing(handler):
        try:
            yield handler, epath.Path(for_orbax(readable_item(_folder(run_dir, step) / item)))
        except Exception as error:  # Orbax reports a damaged file by many types, this one too.
            if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
                raise UserError(
                    f"the checkpoint of step {step} does not fit in memory on this mesh. "
                    "Shard it over more devices, as with --mesh fsdp=N or expert=N."
                ) from error
            raise DamagedCheckpoint(_folder(run_dir, step), cause_of(error)) from error


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def orbax() -> Any:
    """Orbax is slow to import, and a new run needs it only at its first save."""
    return importlib.import_module("orbax.checkpoint")
