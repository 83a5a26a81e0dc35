"""Scores a model on every target of a split, once."""

import dataclasses
import functools
import itertools
import logging
import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core import sharding
from moe_transformer.core.errors import TrainingError, UserError
from moe_transformer.core.progress import progress
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Image, Task, Text
from moe_transformer.data import Counts, Dataset
from moe_transformer.data.packing import NOTHING
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.outputs import outputs
from moe_transformer.distributed import cluster
from moe_transformer.evaluation.losses import token_losses
from moe_transformer.models import Batch, Model
from moe_transformer.models.one_stack import AttentionLM
from moe_transformer.runs import Run
from moe_transformer.runs.plug_ins import naming_missing
from moe_transformer.runs.record import read_record, stored_data
from moe_transformer.runs.run import as_run
from moe_transformer.storage.paths import locate

_log = logging.getLogger(__name__)
Scores = dict[str, float]


class Limits(NamedTuple):
    """Of an evaluation."""

    rows: int
    """Those of a batch."""
    batches: int | None = None
    stops: Callable[[], bool] = lambda: False
    """Once it is true, the evaluation hurries to an end, and its result is void."""


def evaluate(
    run: Run | str | Path,
    split: str = "validation",
    *,
    problem: str | None = None,
    data: str | Path | None = None,
    beam: int = 4,
    length_penalty: float = 0.6,
) -> Scores:
    """`loss`, `accuracy` and the other figures of docs/evaluation.md, by default on the run's data.

    The problem's own metrics, such as `bleu`, are taken on outputs found by this beam search.
    """
    run = fit_to_problem(as_run(run), problem, data)
    options = Options(temperature=0, beam=beam, length_penalty=length_penalty)
    cluster.require_same({"--beam": [beam, length_penalty]})
    return _by_part(
        open_data(run, split, problem, data),
        split,
        lambda part: (
            _scores(run, part, split, Limits(_rows(run))) | _decoded(run, part, split, options)
        ),
    )


def fit_to_problem(run: Run, problem: str | None, data: str | Path | None) -> Run:
    """A language model has the same weights for text alone and for pairs, so it can take either."""
    if not (problem and type(run.model) is AttentionLM and len(run.model.tasks) == 1):
        return run
    if not data and problem == read_record(run.directory).problem:
        return run
    with cluster.together():
        tasks = register.problem[problem](run.config, locate(data) if data else None).tasks()
    if tasks[1:] or not run.model.causal or tasks[0].kinds not in AttentionLM.accepts:
        return run
    if tasks[0].kinds == run.model.tasks[0].kinds:
        return run
    model = nnx.clone(run.model)
    model.tasks = tuple(tasks)
    return dataclasses.replace(run, model=model)


def open_data(run: Run, split: str, problem: str | None, data: str | Path | None) -> Dataset:
    """By default the run's own, under its tokenizer."""
    record = read_record(run.directory)
    if not (name := problem or record.problem):
        raise UserError(f"{run.directory} has no data of its own yet. Give --problem and --data.")
    is_own = data is None and problem in (None, record.problem)
    path = stored_data(record) if is_own else locate(data) if data else None
    with cluster.together(), naming_missing(run.directory, record):
        source = register.problem[name](run.config, path)
        dataset = source.prepare(run.tokenizer, run.model.tasks)
        dataset.require_split(split)
        fingerprint = dataset.fingerprint()[split]
    cluster.require_same({"--split": split, "--problem": problem, "the data": fingerprint})
    if is_own and record.fingerprint and fingerprint != record.fingerprint.get(split):
        _log.warning("the %s split has changed since this run was trained.", split)
    if data and "test" not in dataset.splits and fingerprint != record.fingerprint.get(split):
        _log.warning(
            f"only the {split} split of {data} is scored. To score all of it, put it in a folder "
            "named test, give that folder's parent as --data, and use --split test."
        )
    return dataset


def validate(
    run: Run, dataset: Dataset, stops: Callable[[], bool], objective: Any = None
) -> Scores:
    """Without a problem's `metrics`. `objective` is the run's own, with what it has loaded."""
    limits = Limits(_rows(run), run.config.train.eval_batches, stops)
    return _by_part(
        dataset, "validation", lambda p: _scores(run, p, "validation", limits, objective)
    )


def _scores(run: Run, part: Dataset, split: str, limits: Limits, objective: Any = None) -> Scores:
    if not part.objective:
        return _likelihood(run, part, split, limits)
    kind = register.objective[part.objective]
    scorer = objective if isinstance(objective, kind) else kind(run.config)
    with jax.set_mesh(run.mesh):
        scores = scorer.scores(run, part, split, limits)
    if not (math.isfinite(scores["loss"]) or limits.stops()):
        raise TrainingError(f"the evaluation loss is {scores['loss']}.")
    return scores


def _by_part(dataset: Dataset, split: str, measure: Callable[[Dataset], Scores]) -> Scores:
    if dataset.parts() == [dataset]:
        return measure(dataset)
    named = dataset.parts_by_name()
    if absent := [name for name, p in named.items() if split not in p.splits]:
        _log.warning("left out, as they have no %s split: %s.", split, ", ".join(absent))
    parts = {name: measure(p) for name, p in named.items() if split in p.splits}
    scores = {f"{name}/{key}": value for name, part in parts.items() for key, value in part.items()}
    return {"loss": float(np.mean([part["loss"] for part in parts.values()])), **scores}


def _rows(run: Run) -> int:
    """As many as a micro-batch, which is known to fit, rounded up to divide over the mesh."""
    train, pieces = run.config.train, sharding.shards("batch", run.mesh)
    return math.ceil(train.batch_size / train.accumulate / pieces) * pieces


def _likelihood(run: Run, part: Dataset, split: str, limits: Limits) -> Scores:
    rows, most, stops = limits
    task, seq_len = part.tasks[0], run.config.train.seq_len
    with cluster.together():
        batches = part.eval_batches(split, rows, seq_len)
        counts = None if most else part.counts(split, seq_len)
    totals, seen = np.zeros(3), []  # float64: a float32 sum stops counting at 2**24.
    expected = min(operator.length_hint(batches), most or math.inf) or None
    with jax.set_mesh(run.mesh):
        for batch in progress("evaluating", "batches", itertools.islice(batches, most), expected):
            if stops():
                return {"loss": math.nan}
            totals += jax.device_get(batch_totals(run.model, {**batch, "task": task}))
            seen += [batch["targets"][batch["weights"] > 0]] if most else []
    if is_whole := next(batches, None) is None:
        counts = counts or part.counts(split, seq_len)
    else:
        counts = Counts.of_tokens(run.tokenizer, seen if task.targets == Text() else ())
    nats, correct, tokens = totals.tolist()
    if counts.overlong:
        message = (
            f"{counts.overlong:,} examples of the {split} split of {part.name} are longer than "
            f"train.seq_len={seq_len}, and are not scored. `moe eval --set train.seq_len=N` "
            "takes them in."
        )
        if not tokens:
            raise UserError(f"all {message}")
        _log.warning(message)
    if not math.isfinite(nats):
        raise TrainingError(f"the evaluation loss is {nats}.")
    scores = {"loss": nats / max(tokens, 1), **_in_own_units(task, nats, max(tokens, 1), counts)}
    scores |= {"accuracy": correct / max(tokens, 1), "tokens": round(tokens)}
    has_limit = (
        task.inputs and Text() in (task.inputs, task.targets) and is_whole
    ) or counts.overlong
    return scores | ({"overlong": counts.overlong} if has_limit else {})


def _in_own_units(task: Task, nats: float, tokens: float, counts: Counts) -> Scores:
    if isinstance(task.targets, Image):
        return {"bits_per_dim": nats / math.log(2) / tokens}
    if task.targets != Text():
        return {}
    logs = {"perplexity": nats / tokens, "word_perplexity": nats / max(counts.words, 1)}
    # Text without spaces has a word perplexity that no float holds.
    perplexities = {name: math.exp(log) for name, log in logs.items() if log < 700}
    return {"bits_per_byte": nats / math.log(2) / max(counts.bytes, 1), **perplexities}


def _decoded(run: Run, part: Dataset, split: str, options: Options) -> Scores:
    if not (metrics := {name: register.metric[name] for name in part.metrics}):
        return {}
    frame = Frame(run, part.tasks[0])
    pairs = functools.partial(part.pairs, split, run.config.train.seq_len)
    prompts = (frame.rows.piece(inputs)._replace(targets=NOTHING) for inputs, _ in pairs())
    options = dataclasses.replace(options, batch_size=_rows(run))
    found, wanted = [*map(frame.value, outputs(frame, prompts, options))], list[Any]()
    if frame.task.targets != Text():
        wanted = [frame.value(frame.rows.piece(*pair).targets.tolist()) for pair in pairs()]
    wanted = wanted or list(part.references(split, run.config.train.seq_len))
    return {name: metric(run.config, found, wanted) for name, metric in metrics.items()}


@jax.jit
def batch_totals(model: Model, batch: Batch) -> tuple[Array, Array, Array]:
    """The summed loss, the right guesses, and the targets."""

    def measure(logits_BxLxV: Array, targets_BxL: Array) -> tuple[Array, Array]:
        return token_losses(logits_BxLxV, targets_BxL)[0], logits_BxLxV.argmax(-1) == targets_BxL

    nats_BxL, correct_BxL = model.from_logits(measure, model(batch)[0], batch)
    weights_BxL = batch["weights"]
    return (weights_BxL * nats_BxL).sum(), (weights_BxL * correct_BxL).sum(), weights_BxL.sum()
