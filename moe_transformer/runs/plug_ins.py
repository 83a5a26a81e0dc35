"""A run keeps a copy of its plug-ins, and notices when the loaded ones compute something else.

The copy is never imported. What is compared is a digest of each thing that plug-ins take part
in, such as the model's traced program. A trace also changes with the libraries, so after an
upgrade or on another machine, unchanged source is enough.
"""

import contextlib
import functools
import logging
import operator
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from moe_transformer.core import sharding
from moe_transformer.core.config import Affects, Experiment, affecting, flatten
from moe_transformer.core.errors import UserError
from moe_transformer.core.plug_in_files import ACCEPTS_CHANGES, files_of
from moe_transformer.core.registry import plug_ins_named, register, replacements_looked_up
from moe_transformer.data.packing import Rows
from moe_transformer.data.provenance import digest
from moe_transformer.kernels.native import ffi
from moe_transformer.models import Model, abstract_model
from moe_transformer.models.model import resolve
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.fingerprints import program_digest, source_digest
from moe_transformer.runs.record import PLUG_INS_FOLDER, PlugIn, PlugIns, Record, environment
from moe_transformer.storage.writing import write_atomically

_log = logging.getLogger(__name__)
Probes = dict[str, Callable[[], str]]
"""For some keys of `_KINDS`, a function that gives a digest of what the loaded code does there."""
_IN_MODELS = "model", "layer", "residual", "router", "expert"
_KINDS = {
    "outputs": _IN_MODELS,
    "decoding": _IN_MODELS,
    "training step": (*_IN_MODELS, "balance_loss", "loss", "objective", "optimizer", "schedule"),
    "training batches": ("problem", "reader"),
}
"""What has a digest, with the kinds of plug-in that take part in it."""
TRACING_MESH: Any = sharding.abstract_mesh({}, sharding.Device("cpu", "cpu"))


def described(record: Record, probes: Probes, problems: Iterable[str] = ()) -> Record:
    """The record, with the loaded plug-ins that its settings, its problem or `problems` name."""
    used = _used(record, problems)
    record = record.model_copy(update={"replaced_built_ins": _replaced_built_ins(record)})
    if not used:
        return record.model_copy(update={"plug_ins": None})
    sums = {file.name: file.sha256 for file in files_of(used.values())}
    plug_ins = PlugIns(
        folder=f"{PLUG_INS_FOLDER}/{digest(sorted(sums.items()))[:12]}",
        files=sums,
        entries={key: _entry(entry) for key, entry in used.items()},
        results={name: _result(probe) for name, probe in probes.items() if _part_of(name, used)},
        environment=_environment(),
    )
    return record.model_copy(update={"plug_ins": plug_ins})


def write_copy(run_dir: Path, record: Record, problems: Iterable[str] = ()) -> None:
    """Stores the files of a record that `described` gave. Earlier copies stay."""
    for file in files_of(_used(record, problems).values()):
        assert record.plug_ins
        if not (path := run_dir / record.plug_ins.folder / file.name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, [file.content])


def has_same_files(record: Record) -> bool:
    now = described(record, {}).plug_ins
    return (now and now.files) == (record.plug_ins and record.plug_ins.files)


def require_same_code(
    run_dir: Path, record: Record, probes: Probes, problems: Iterable[str] = ()
) -> Record:
    """Refuses plug-ins that compute something else than the run's, and returns the record.

    It may write, so in a cluster only the leader calls it.
    """
    record = _require_same_built_ins(run_dir, record, probes, problems)
    if not (stored := record.plug_ins):
        return record
    used = _used(record, problems)
    entries = {key: _entry(entry) for key, entry in used.items()}
    for name in [name for name in probes if name in stored.results]:
        before = stored.results[name]
        is_comparable = before is not None and stored.environment == _environment()
        sources = ([e.source for e in _part_of(name, each)] for each in (stored.entries, entries))
        if not is_comparable and operator.eq(*sources):
            continue
        result = _result(probes[name])
        if result is not None and result == before:
            continue
        missing = _missing(run_dir, stored, _KINDS[name])
        if ACCEPTS_CHANGES.get() and not (missing and result is None):
            return _accepted(run_dir, record, described(record, probes, problems), problems)
        if missing:
            raise UserError(missing)
        known = stored.files.values()
        edited = [str(file.path) for file in files_of(used.values()) if file.sha256 not in known]
        raise UserError(
            f"{', '.join(edited) or 'something that its plug-ins read'} has changed since "
            f"{run_dir} was stored, in a way that {'alters' if is_comparable else 'may alter'} the "
            f"run's {name}. {_copies(run_dir, stored)} To go on with the new code, add "
            "--accept-changed-code, which the run's history then records."
        )
    return record


@contextlib.contextmanager
def naming_missing(run_dir: Path, record: Record) -> Iterator[None]:
    """An error about a name that a plug-in of this run had then says which file that was in."""
    try:
        yield
    except UserError as error:
        stored = record.plug_ins
        named = [key for key in stored.entries if key.split()[1] in str(error)] if stored else []
        if stored and (missing := _missing(run_dir, stored, [key.split()[0] for key in named])):
            raise UserError(missing) from error
        raise


def model_probes(record: Record, vocab_size: int) -> Probes:
    @functools.cache
    def model_and_batch() -> tuple[Model, Any]:
        config = traced_config(record)
        model = abstract_model(config, vocab_size, record.model_tasks())
        rows = [Rows(config, task, 0, config.train.seq_len).collate([[]]) for task in model.tasks]
        return model, [row | {"task": task} for row, task in zip(rows, model.tasks, strict=True)]

    def outputs(model: Model, batch: Any) -> Any:
        return model.logits(model(batch)[0], batch["task"])

    def decoding(model: Model, batch: Any) -> Any:
        return model(batch, model.init_state(batch, batch["tokens"].shape[1]))[:2]

    def probe(f: Callable[[Model, Any], Any]) -> str:
        model, batches = model_and_batch()
        return digest(program_digest(f, model, batch) for batch in batches)

    return {f.__name__: functools.cache(functools.partial(probe, f)) for f in (outputs, decoding)}


def traced_config(record: Record) -> Experiment:
    """The stored settings, but with the usual way of computing each result.

    Layers stay stacked or apart, as some plug-ins work only on those that are apart.
    """
    settings = flatten(Experiment(record.config).to_dict())
    methods = set(affecting(Affects.METHOD, settings)) - {"model.scan_repeats"}
    return Experiment({key: value for key, value in settings.items() if key not in methods})


def _used(record: Record, problems: Iterable[str]) -> dict[str, Any]:
    return plug_ins_named(record.config, record.problem, *problems)


def _replaced_built_ins(record: Record) -> list[str]:
    """Returns the loaded plug-ins that the run uses under a built-in's name."""
    with replacements_looked_up() as replaced:
        resolve(Experiment(record.config))
        if record.problem and record.problem in register.problem:
            register.problem[record.problem]
    return sorted(replaced)


def _require_same_built_ins(
    run_dir: Path, record: Record, probes: Probes, problems: Iterable[str]
) -> Record:
    """Refuses a name that meant a built-in and now means a plug-in, or the other way round."""
    if record.replaced_built_ins is None:
        return record
    before, now = set(record.replaced_built_ins), set(_replaced_built_ins(record))
    if before == now:
        return record
    if ACCEPTS_CHANGES.get():
        return _accepted(run_dir, record, described(record, probes, problems), problems)
    if before - now:
        copies = _copies(run_dir, record.plug_ins) if record.plug_ins else ""
        raise UserError(
            f"{run_dir} needs a plug-in's {min(before - now)}, in place of the built-in one. Give "
            f"its folder as --user-dir. {copies}"
        )
    raise UserError(
        f"{run_dir} uses the built-in {min(now - before)}, and a loaded plug-in has taken that "
        "name. Leave the plug-in out or rename it. To go on with it, add --accept-changed-code."
    )


def _part_of(name: str, entries: Mapping[str, Any]) -> list[Any]:
    """The entries that take part in the result `name`."""
    return [entry for key, entry in entries.items() if key.split()[0] in _KINDS[name]]


def _entry(entry: Any) -> PlugIn:
    files, name = files_of([entry]), entry.__qualname__.partition(".")[0]
    home = next((file.name for file in files if file.defines(entry)), None)
    return PlugIn(file=home, source=source_digest((file.content for file in files), [name]))


def _result(probe: Callable[[], str]) -> str | None:
    """None if there is no trace, as of decoding in a model that cannot decode."""
    try:
        with jax.sharding.use_abstract_mesh(TRACING_MESH):
            return probe()
    except Exception:  # A plug-in may raise anything, and will again where it is used.
        return None


@functools.cache
def _environment() -> str:
    """A digest of all but plug-ins that a trace may follow from."""
    sources = map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("[!.]*.py")))
    machine = platform.node(), jax.default_backend(), ffi.unsupported_reason()
    options = [jax.config.values[f"jax_{o}"] for o in ("enable_x64", "default_matmul_precision")]
    return digest([*sources, environment()["versions"], machine, options])


def _missing(run_dir: Path, stored: PlugIns, kinds: Iterable[str]) -> str | None:
    """The message about the run's plug-ins of these kinds that are not loaded, if there are any."""
    loaded = plug_ins_named({}, *(key.split()[1] for key in stored.entries))
    needs = [
        f"the {key} of {entry.file or 'a notebook'}"
        for key, entry in stored.entries.items()
        if key.split()[0] in kinds and key not in loaded
    ]
    if not needs:
        return None
    return (
        f"{run_dir} needs {' and '.join(needs)}. Give its folder as --user-dir. "
        f"{_copies(run_dir, stored)}"
    )


def _copies(run_dir: Path, stored: PlugIns) -> str:
    tops = sorted({name.partition("/")[0] for name in stored.files})
    if not tops:
        return "Its plug-ins were not in files, so it has no copy of them."
    flags = " ".join(f"--user-dir {run_dir / stored.folder / top}" for top in tops)
    return f"The run has a copy of its code: if you trust that, use {flags}."


def _accepted(run_dir: Path, old: Record, new: Record, problems: Iterable[str]) -> Record:
    entry = {
        "step": max(saved_steps(run_dir), default=0),
        **environment(),
        "plug_ins": new.plug_ins and new.plug_ins.folder,
        "changed": {},
        "accepted_in_place_of": old.plug_ins and old.plug_ins.folder,
    }
    new = new.model_copy(update={"history": [*old.history, entry]})
    write_copy(run_dir, new, problems)
    new.write(run_dir)
    _log.warning("%s goes on with changed code, as its history now says.", run_dir)
    return new
