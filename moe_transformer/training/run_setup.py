"""Sets a run up in one pass: its config, its data, its model, and then its directory."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from moe_transformer.core.config import Affects, Experiment, affecting, affects, flatten
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import layout, placeholders
from moe_transformer.core.registry import register
from moe_transformer.data import Dataset, Tokenizer
from moe_transformer.data.blends.blend import weights_until
from moe_transformer.data.vocabulary import with_own_tokenizer
from moe_transformer.distributed import cluster
from moe_transformer.distributed.memory import require_memory
from moe_transformer.models import Model
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.models.model import abstract_model, require_fit, resolve
from moe_transformer.models.switches import require_dense, require_switches
from moe_transformer.runs import plug_ins
from moe_transformer.runs.checkpoints import Stored, require_forms, require_storable, saved_steps
from moe_transformer.runs.record import (
    PLUG_INS_FOLDER,
    RECORD_FILE,
    TOKENIZER_FOLDER,
    Record,
    environment,
    read_record,
    stored_data,
)
from moe_transformer.runs.weights import dropped_adapters
from moe_transformer.storage.locks import LOCK_FILE, locked
from moe_transformer.storage.paths import absolute
from moe_transformer.storage.writing import write_atomically
from moe_transformer.training.code_probes import part_names, training_probes
from moe_transformer.training.stored_state import narrow_paths
from moe_transformer.training.trainer import Trainer, require_mesh_fit
from moe_transformer.training.warm_start import inherited_tokenizer

_log = logging.getLogger(__name__)
DEFAULT_PROBLEM = "python_stdlib"
_SHOWN_CLASSES = 20
_UNFINISHED = "*.json*.partial"


@contextlib.contextmanager
def open_run(
    run_dir: Path, config: Experiment, problem: str | None, data: Path | None, mesh: Mesh
) -> Iterator[tuple[Trainer, Dataset, Record]]:
    """Holds the directory's lock. A command that is refused leaves the directory as it was.

    A resumed run's new record is the caller's to write, once its checkpoint has been read.
    """
    require_storable(run_dir)
    config = resolve(config)
    settings = flatten(config.to_dict())
    cluster.require_same({"--problem": problem, "--mesh": dict(mesh.shape), **settings})
    with contextlib.ExitStack() as lock:
        fields = {}
        with cluster.together():
            if cluster.is_leader():
                trainer, dataset, record = _lead(run_dir, config, problem, data, mesh, lock)
                fields = record.model_dump()
        fields = cluster.from_leader(fields)
        with cluster.together():
            if not cluster.is_leader():
                record = Record(**fields)
                dataset = _follow(run_dir, config := Experiment(record.config), record, data)
                vocab_size, tasks = dataset.tokenizer.vocab_size, record.model_tasks()
                narrow = narrow_paths(config, run_dir)
                trainer = Trainer(
                    config, vocab_size, mesh, tasks, will_run=True, narrow=narrow, run_dir=run_dir
                )
        cluster.require_same({f"the {s} split": v for s, v in dataset.fingerprint().items()})
        if _measures_kernels(trainer):
            trainer.tune(record.kernels)
            record.kernels.update(trainer.choices)
        yield trainer, dataset, record


def _measures_kernels(trainer: Trainer) -> bool:
    """On a CPU their order is known."""
    return trainer.device.platform != "cpu"


def _lead(
    run_dir: Path,
    config: Experiment,
    problem: str | None,
    data: Path | None,
    mesh: Mesh,
    lock: contextlib.ExitStack,
) -> tuple[Trainer, Dataset, Record]:
    stored, tokenizer = None, None
    probes: plug_ins.Probes = {}
    if exists := is_run(run_dir):
        lock.enter_context(_locked(run_dir))
        stored = read_record(run_dir)
        lock.enter_context(plug_ins.naming_missing(run_dir, stored))
        problem = problem or stored.problem
        if problem == stored.problem:
            data = data or stored_data(stored)
    else:
        _require_unused(run_dir)
    steps = saved_steps(run_dir) if stored else []
    has_trained = any(steps)  # Step 0 is the weights that an import or an upcycling gave.
    if stored and steps:
        if not problem:
            raise UserError(f"{run_dir} has no data of its own yet. Give --problem and --data.")
        if affecting(Affects.TOKENIZER, Experiment(stored.config).differences(config)):
            config = with_own_tokenizer(config, register.problem[problem](config, data))
        tokenizer = Tokenizer.load(run_dir / TOKENIZER_FOLDER)
        probes = plug_ins.model_probes(stored, tokenizer.vocab_size)
        stored = plug_ins.require_same_code(run_dir, stored, probes)
        require_switches(config, problem, inherited=Experiment(stored.config))
        _compare_settings(run_dir, stored, config, problem, has_trained)
    elif stored and stored.origin:
        raise UserError(
            f"{run_dir} was {' and '.join(stored.origin)}, and has lost its checkpoints. "
            "Make it again, in a new --run-dir."
        )
    else:
        stored = None  # With no checkpoint there is nothing to lose by starting afresh.
        require_switches(config, problem := problem or DEFAULT_PROBLEM)
    config = resolve(config, register.problem[problem].sections)
    source = register.problem[problem](config, data)
    if not stored and (own := with_own_tokenizer(config, source)) is not config:
        source = register.problem[problem](config := own, data)
        _log.info(f"the tokenizer is that of {source.name}: {config.data.tokenizer}")
        tokenizer = source.own_tokenizer()[1]
    tasks = stored.model_tasks() if stored and stored.problem == problem else source.tasks()
    require_fit(config, tasks, problem)
    for task, side in itertools.product(tasks, ("inputs", "targets")):
        if names := getattr(getattr(task, side), "names", None):
            more = ", ..." * (len(names) > _SHOWN_CLASSES)
            _log.info(f"{len(names):,} classes: {', '.join(names[:_SHOWN_CLASSES])}{more}")
    vocab_size = tokenizer.vocab_size if tokenizer else config.data.expected_vocab_size()
    # Tokenising can take hours, so a model that cannot be built is refused before it.
    require_mesh_fit(config, model := abstract_model(config, vocab_size, tasks), mesh)
    if not config[LoRAConfig].rank:  # Under LoRA the frozen weights may stay in bfloat16.
        require_memory("the parameters", layout(model, mesh))
    if not stored:
        require_dense(config, model)
    record = Record(
        problem=problem,
        data=str(absolute(data)) if data else None,
        fingerprint={},
        tasks=[task.to_dict() for task in tasks],
        config=config.to_dict(),
        history=[],
        origin=stored.origin if stored else {},
        kernels=stored.kernels if stored else {},
    )
    parts, request = list(part_names(source)), contextlib.ExitStack()
    if not (stored and stored.config == record.config and stored.tasks == record.tasks):
        probes = {}
    if stored and not has_trained:
        _require_same_weights(run_dir, model)
        probes = probes or plug_ins.model_probes(record, vocab_size)
        asked = _with_history(run_dir, stored, plug_ins.described(record, probes, parts), mesh)
        request.enter_context(_recorded_unless_refused(run_dir, asked, parts))
    with request:
        tokenizer = tokenizer or inherited_tokenizer(config, model)
        dataset = _started(source.prepare(tokenizer, tasks), config)
        is_judged = config.train.keep_best or config.train.patience
        if is_judged and "validation" not in dataset.splits:
            raise UserError(
                f"train.keep_best and train.patience need a validation split in {problem}."
            )
        if dataset.tokenizer.vocab_size != vocab_size:  # A small corpus gives fewer subwords.
            model = abstract_model(config, vocab_size := dataset.tokenizer.vocab_size, tasks)
        narrow = narrow_paths(config, run_dir)
        trainer = Trainer(
            config, vocab_size, mesh, will_run=True, model=model, narrow=narrow, run_dir=run_dir
        )
        trainer.pure.objective.require_fit(dataset.tokenizer, trainer.tasks)
    record = record.model_copy(update={"fingerprint": dataset.fingerprint(), "size": trainer.size})
    if not exists:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock.enter_context(_locked(run_dir))
        _require_unused(run_dir)
    probes = probes or plug_ins.model_probes(record, vocab_size)
    probes = {**probes, **training_probes(run_dir, record, dataset)}
    if stored and has_trained:
        _compare_data(run_dir, stored.fingerprint, record.fingerprint, steps[-1])
        stored_probes = probes
        if stored.config != record.config:
            stored_probes = training_probes(run_dir, stored, dataset)
        stored = plug_ins.require_same_code(run_dir, stored, stored_probes, parts)
    record = _with_history(run_dir, stored, plug_ins.described(record, probes, parts), mesh)
    plug_ins.write_copy(run_dir, record, parts)
    if not stored:
        dataset.tokenizer.save(run_dir / TOKENIZER_FOLDER)
        record.write(run_dir)
    trainer.pure.objective.store()
    for unfinished in run_dir.glob(_UNFINISHED):
        unfinished.unlink()
    return trainer, dataset, record


@contextlib.contextmanager
def _recorded_unless_refused(run_dir: Path, asked: Record, parts: list[str]) -> Iterator[None]:
    """A fine-tune that is killed while its data is prepared must not resume as its source's job."""
    before = (run_dir / RECORD_FILE).read_bytes()
    plug_ins.write_copy(run_dir, asked, parts)
    asked.write(run_dir)
    try:
        yield
    except UserError:
        write_atomically(run_dir / RECORD_FILE, [before])
        raise


def _require_same_weights(run_dir: Path, model: Model) -> None:
    """Refuses settings that the weights of step 0 do not fit."""
    stored, shapes = Stored(run_dir, 0, "weights", checked=False), placeholders(model)
    if dropped_adapters(stored.forms, shapes):
        raise UserError(
            f"{run_dir} has trained adapters that these lora settings have no place for. Give "
            "the settings to moe fork, which merges them."
        )
    require_forms(stored.forms, shapes, (), stored.name)


def _follow(run_dir: Path, config: Experiment, record: Record, data: Path | None) -> Dataset:
    """The data on another process of a cluster, under the tokenizer that the leader saved."""
    if not is_run(run_dir):
        raise UserError(
            f"{run_dir} is not the folder that process 0 sees. "
            "Use a --run-dir on a shared file system, or in gs://."
        )
    source = register.problem[str(record.problem)](config, data or stored_data(record))
    tokenizer = Tokenizer.load(run_dir / TOKENIZER_FOLDER)
    return _started(source.prepare(tokenizer, record.model_tasks()), config)


def _started(dataset: Dataset, config: Experiment) -> Dataset:
    """Makes a row of each part, so that a mistake in the data shows now and not in a step."""
    for part in dataset.parts():
        part.train_batch(range(1), config.train.seq_len, config.train.seed)
    return dataset


def _locked(run_dir: Path) -> contextlib.AbstractContextManager[None]:
    refusal = f"another process is training in {run_dir}. Stop it, or use another --run-dir."
    return locked(run_dir / LOCK_FILE, refusal)


def is_run(run_dir: Path) -> bool:
    return (run_dir / RECORD_FILE).exists()


def _require_unused(run_dir: Path) -> None:
    paths = set(run_dir.glob("[!.]*"))
    if (run_dir / LOCK_FILE).exists():  # A start was killed before its record was whole.
        paths -= {run_dir / TOKENIZER_FOLDER, run_dir / PLUG_INS_FOLDER, *run_dir.glob(_UNFINISHED)}
    if run_dir.is_file() or paths:
        raise UserError(f"{run_dir} holds files that are not this run's. Use a new --run-dir.")


def _compare_settings(
    run_dir: Path, stored: Record, config: Experiment, problem: str, has_trained: bool
) -> None:
    """Before its first step, a run is bound only by its tokenizer and the shapes of its weights."""
    changes = Experiment(stored.config).differences(config)
    fixed = {key: changes[key] for key in affecting(Affects.TOKENIZER, changes)}
    if has_trained:
        fixed = {
            key: pair for key, pair in changes.items() if not affects(key).may_change_on_resume
        }
        if problem != stored.problem:
            fixed["problem"] = (stored.problem, problem)
    _refuse(run_dir, "settings", fixed)
    if any(key.startswith("rules.warm_start") and now for key, (_, now) in changes.items()):
        raise UserError(
            f"rules.warm_start has no effect on {run_dir}, which has weights of its own. "
            "Use a new --run-dir."
        )
    for key, (before, now) in changes.items():
        if has_trained or not key.startswith("train."):
            _log.warning("%s was %s, and is %s for any further steps.", key, before, now)


def _compare_data(
    run_dir: Path, stored: Mapping[str, str], now: Mapping[str, str], done: int
) -> None:
    """A blend's weights may change for the steps that are still to come."""
    pairs = {
        split: [own.get(split) and weights_until(own[split], done) for own in (stored, now)]
        for split in ("train", "validation")
    }
    _refuse(run_dir, "data", {split: (a, b) for split, (a, b) in pairs.items() if a != b})


def _refuse(run_dir: Path, what: str, changes: Mapping[str, tuple[Any, Any]]) -> None:
    if changes:
        lines = "".join(f"  {key}: stored {a}, given {b}\n" for key, (a, b) in changes.items())
        raise UserError(
            f"{run_dir} was started with other {what}:\n{lines}"
            f"Resume it with the stored {what}, or use a new --run-dir."
        )


def _with_history(run_dir: Path, stored: Record | None, record: Record, mesh: Mesh) -> Record:
    """The record with the stored history, and a further entry if anything in one has changed."""
    now = environment() | {"devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}"}
    if record.plug_ins:
        now["plug_ins"] = record.plug_ins.folder
    history: list[dict[str, Any]] = [{"step": 0, **now, "changed": {}}]
    if stored:
        changed = Experiment(stored.config).differences(Experiment(record.config))
        entry = {"step": saved_steps(run_dir)[-1], **now, "changed": changed}
        is_news = changed or stored.history[-1] | now != stored.history[-1]
        history = [*stored.history, entry] if is_news else stored.history
    return record.model_copy(update={"history": history})
