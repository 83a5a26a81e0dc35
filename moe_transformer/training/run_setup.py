"""Sets a run up in one pass: its config, its data, its model, and then its directory."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from jax.sharding import Mesh

from moe_transformer.core.config import Affects, Experiment, affecting, flatten
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import layout
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task
from moe_transformer.data import Dataset, Problem, Tokenizer
from moe_transformer.data.vocabulary import with_own_tokenizer
from moe_transformer.distributed import cluster
from moe_transformer.distributed.memory import require_memory
from moe_transformer.models import Model
from moe_transformer.models.building import abstract_model
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.models.model import require_fit, resolve
from moe_transformer.models.switches import require_dense, require_switches
from moe_transformer.runs import plug_ins
from moe_transformer.runs.checkpoint_writer import require_storable
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.measured_kernels import MeasuredKernels
from moe_transformer.runs.record import (
    PLUG_INS_FOLDER,
    RECORD_FILE,
    TOKENIZER_FOLDER,
    Record,
    read_record,
    stored_data,
)
from moe_transformer.storage.locks import LOCK_FILE, locked
from moe_transformer.storage.paths import absolute
from moe_transformer.storage.writing import write_atomically
from moe_transformer.training.autotuning import autotune
from moe_transformer.training.batch_sources import BatchSource
from moe_transformer.training.code_probes import part_names, training_probes
from moe_transformer.training.resuming import (
    require_same_data,
    require_same_settings,
    require_same_weights,
    with_history,
)
from moe_transformer.training.stored_state import bfloat16_paths
from moe_transformer.training.trainer import Trainer, require_mesh_fit
from moe_transformer.training.warm_start import inherited_tokenizer

_log = logging.getLogger(__name__)
DEFAULT_PROBLEM = "python_stdlib"
_SHOWN_CLASSES = 20
_UNFINISHED = "*.json*.partial"


@contextlib.contextmanager
def open_run(
    run_dir: Path,
    config: Experiment,
    problem: str | None,
    data: Path | None,
    mesh: Mesh,
    batches: BatchSource | None = None,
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
                start = _Start(run_dir, config, problem, data, mesh, lock)
                trainer, dataset, record = start.open(type(batches).__name__ if batches else None)
                fields = record.model_dump()
        fields = cluster.from_leader(fields)
        with cluster.together():
            if not cluster.is_leader():
                record = Record(**fields)
                dataset = _follow(run_dir, config := Experiment(record.config), record, data)
                sizes = dataset.tokenizer.vocab_size, record.model_tasks()
                model = abstract_model(config, *sizes, mesh.shape["stage"])
                trainer = _trainer(run_dir, config, dataset, mesh, model)
        cluster.require_same({f"the {s} split": v for s, v in dataset.fingerprint().items()})
        if _measures_kernels(trainer):
            autotune(trainer, record.kernels)
        yield trainer, dataset, record


def _measures_kernels(trainer: Trainer) -> bool:
    """On a CPU their order is known."""
    return trainer.device.platform != "cpu"


class _Start:
    """The leader's part. Making one settles the settings, the problem and the model."""

    def __init__(
        self,
        run_dir: Path,
        config: Experiment,
        problem: str | None,
        data: Path | None,
        mesh: Mesh,
        lock: contextlib.ExitStack,
    ) -> None:
        self.run_dir, self.config, self.data, self.mesh, self.lock = (
            run_dir,
            config,
            data,
            mesh,
            lock,
        )
        self.stored: Record | None = None
        """The run's record, if it has a checkpoint. Without one, starting afresh loses nothing."""
        self.tokenizer: Tokenizer | None = None
        self.probes: plug_ins.Probes = {}
        self.steps: list[int] = []
        self.exists = is_run(run_dir)
        if self.exists:
            problem = self._read_stored(problem)
        else:
            _require_unused(run_dir)
        self.problem = problem or DEFAULT_PROBLEM
        if not self.stored:
            require_switches(self.config, self.problem)
        self.source, self.tasks = self._open_problem()
        self.vocab_size = (
            self.tokenizer.vocab_size if self.tokenizer else self.config.data.expected_vocab_size()
        )
        self.model = self._checked_model()

    @property
    def has_trained(self) -> bool:
        """Step 0 is the weights that an import or an upcycling gave."""
        return any(self.steps)

    def open(self, batch_source: str | None) -> tuple[Trainer, Dataset, Record]:
        """Prepares the data, and then makes the directory or compares it with the stored run."""
        run_dir, stored, parts = self.run_dir, self.stored, list(part_names(self.source))
        record = self._new_record(batch_source)
        is_same_model = stored and (stored.config, stored.tasks) == (record.config, record.tasks)
        probes = self.probes if is_same_model else {}
        with contextlib.ExitStack() as request:
            if stored and not self.has_trained:
                require_same_weights(run_dir, self.model)
                probes = probes or plug_ins.model_probes(record, self.vocab_size)
                asked = with_history(
                    run_dir, stored, plug_ins.described(record, probes, parts), self.mesh
                )
                request.enter_context(_recorded_unless_refused(run_dir, asked, parts))
            trainer, dataset = self._prepare(reads_data=not batch_source)
        record = record.model_copy(
            update={"fingerprint": dataset.fingerprint(), "size": trainer.size}
        )
        if not self.exists:
            run_dir.mkdir(parents=True, exist_ok=True)
            self.lock.enter_context(_locked(run_dir))
            _require_unused(run_dir)
        probes = probes or plug_ins.model_probes(record, trainer.vocab_size)
        probes = {**probes, **training_probes(run_dir, record, dataset)}
        if stored and self.has_trained:
            require_same_data(run_dir, stored, record, self.steps[-1])
            is_same = stored.config == record.config
            stored_probes = probes if is_same else training_probes(run_dir, stored, dataset)
            stored = plug_ins.require_same_code(run_dir, stored, stored_probes, parts)
        record = with_history(run_dir, stored, plug_ins.described(record, probes, parts), self.mesh)
        plug_ins.write_copy(run_dir, record, parts)
        if not stored:
            dataset.tokenizer.save(run_dir / TOKENIZER_FOLDER)
            record.write(run_dir)
        trainer.pure.objective.store()
        for unfinished in run_dir.glob(_UNFINISHED):
            unfinished.unlink()
        return trainer, dataset, record

    def _read_stored(self, problem: str | None) -> str | None:
        """Locks the run, and refuses settings that it cannot go on under. Returns the problem."""
        run_dir = self.run_dir
        self.lock.enter_context(_locked(run_dir))
        stored = read_record(run_dir)
        self.lock.enter_context(plug_ins.naming_missing(run_dir, stored))
        problem = problem or stored.problem
        if problem == stored.problem:
            self.data = self.data or stored_data(stored)
        self.steps = saved_steps(run_dir)
        if not self.steps and stored.origin:
            raise UserError(
                f"{run_dir} was {' and '.join(stored.origin)}, and has lost its checkpoints. "
                "Make it again, in a new --run-dir."
            )
        if not self.steps:
            return problem
        if not problem:
            raise UserError(f"{run_dir} has no data of its own yet. Give --problem and --data.")
        if affecting(Affects.TOKENIZER, Experiment(stored.config).differences(self.config)):
            source = register.problem[problem](self.config, self.data)
            self.config = with_own_tokenizer(self.config, source)
        self.tokenizer = Tokenizer.load(run_dir / TOKENIZER_FOLDER)
        self.probes = plug_ins.model_probes(stored, self.tokenizer.vocab_size)
        self.stored = stored = plug_ins.require_same_code(run_dir, stored, self.probes)
        require_switches(self.config, problem, inherited=Experiment(stored.config))
        require_same_settings(run_dir, stored, self.config, problem, self.steps[-1])
        return problem

    def _open_problem(self) -> tuple[Problem, Sequence[Task]]:
        kind = register.problem[self.problem]
        self.config = resolve(self.config, kind.sections)
        source = kind(self.config, self.data)
        if (
            not self.stored
            and (config := with_own_tokenizer(self.config, source)) is not self.config
        ):
            self.config, source = config, kind(config, self.data)
            _log.info(f"the tokenizer is that of {source.name}: {config.data.tokenizer}")
            self.tokenizer = source.own_tokenizer()[1]
        is_stored = self.stored and self.stored.problem == self.problem
        tasks = self.stored.model_tasks() if self.stored and is_stored else source.tasks()
        require_fit(self.config, tasks, self.problem)
        for task, side in itertools.product(tasks, ("inputs", "targets")):
            if names := getattr(getattr(task, side), "names", None):
                ellipsis = ", ..." * (len(names) > _SHOWN_CLASSES)
                _log.info(f"{len(names):,} classes: {', '.join(names[:_SHOWN_CLASSES])}{ellipsis}")
        return source, tasks

    def _checked_model(self) -> Model:
        """Tokenising can take hours, so a model that cannot be built is refused before it."""
        model = abstract_model(self.config, self.vocab_size, self.tasks, self.mesh.shape["stage"])
        require_mesh_fit(self.config, model, self.mesh)
        if not self.config[LoRAConfig].rank:  # Under LoRA the frozen weights may stay in bfloat16.
            require_memory("the parameters", layout(model, self.mesh))
        if not self.stored:
            require_dense(self.config, model)
        return model

    def _new_record(self, batch_source: str | None) -> Record:
        return Record(
            problem=self.problem,
            data=str(absolute(self.data)) if self.data else None,
            fingerprint={},
            tasks=[task.to_dict() for task in self.tasks],
            config=self.config.to_dict(),
            history=[],
            origin=self.stored.origin if self.stored else {},
            kernels=self.stored.kernels if self.stored else MeasuredKernels(),
            batch_source=batch_source,
        )

    def _prepare(self, reads_data: bool) -> tuple[Trainer, Dataset]:
        config, model = self.config, self.model
        tokenizer = self.tokenizer or inherited_tokenizer(config, model)
        dataset = _started(self.source.prepare(tokenizer, self.tasks), config)
        if (config.train.keep_best or config.train.patience) and "validation" not in dataset.splits:
            raise UserError(
                f"train.keep_best and train.patience need a validation split in {self.problem}."
            )
        if dataset.tokenizer.vocab_size != self.vocab_size:  # A small corpus gives fewer subwords.
            sizes = dataset.tokenizer.vocab_size, self.tasks
            model = abstract_model(config, *sizes, self.mesh.shape["stage"])
        trainer = _trainer(self.run_dir, config, dataset, self.mesh, model)
        for part in dataset.parts() if reads_data else ():
            trainer.pure.objective.require_data(part)
        trainer.pure.objective.require_fit(dataset.tokenizer, trainer.tasks)
        return trainer, dataset


def _trainer(
    run_dir: Path, config: Experiment, dataset: Dataset, mesh: Mesh, model: Model
) -> Trainer:
    return Trainer(
        config,
        dataset.tokenizer.vocab_size,
        mesh,
        will_run=True,
        model=model,
        bfloat16_paths=bfloat16_paths(config, run_dir),
        run_dir=run_dir,
        fields=dataset.fields,
    )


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
