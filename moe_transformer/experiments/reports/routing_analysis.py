"""The part of a report that comes from running the model on some of its data."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from moe_transformer.core import sharding
from moe_transformer.core.progress import progress
from moe_transformer.data import Dataset
from moe_transformer.decoding import Routes
from moe_transformer.decoding.routes import routes_of, slots, traces
from moe_transformer.experiments.expert_usage import moe_layers
from moe_transformer.experiments.reports import experts, pictures
from moe_transformer.models import Batch
from moe_transformer.runs import Run
from moe_transformer.runs.checkpoints import DamagedCheckpoint, saved_steps
from moe_transformer.runs.run import read_model, source_of

_log = logging.getLogger(__name__)
TOKENS = 2**15
"""About as many as the statistics are taken over."""
SAMPLE_TOKENS = 256
TYPICAL_TOKENS = 10
MAX_CHECKPOINTS = 8
MAX_HEADS = 4
MAX_ATTENTION_LAYERS = 12


def first_batches(run: Run, part: Dataset, split: str, tokens: int = TOKENS) -> list[Batch]:
    seq_len, pieces = run.config.train.seq_len, sharding.shards("batch", run.mesh)
    rows = pieces * max(min(2048 // seq_len, 16) // pieces, 1)
    source: Any = (
        {**batch, "task": part.tasks[0]} for batch in part.eval_batches(split, rows, seq_len)
    )
    batches: list[Batch] = [next(source)]
    batches += itertools.islice(source, max(tokens // batches[0]["tokens"].size - 1, 0))
    return batches


def analyse_routing(run: Run, part: Dataset, split: str, *, draws: bool = True) -> dict[str, Any]:
    """If it `draws`, what the page shows, and else its numbers."""
    batches, pieces = first_batches(run, part, split), sharding.shards("batch", run.mesh)
    found = routes_of(run, iter(progress("routing", "batches", batches)))
    # A plug-in may pass on a layer's traces under any name, so the name cannot lead to its router.
    sizes = {
        name: max(routes.logits.shape[1], routes.expert_ids.max(initial=0) + 1)
        for name, routes in found.items()
    }
    pairs = {name: experts.together(own, sizes[name]) for name, own in found.items()}
    layers = {name: _layer(run, own, sizes[name]) for name, own in found.items()}
    steps, since, until = _changes(run, batches, found)
    if not draws:
        return {
            name: {
                "tokens": own["tokens"],
                "experts_per_token": float(found[name]._computed.mean(dtype=float)),
                "load": [float(share) for share, _ in own["experts"]],
                "dead": own["dead"],
                "typical_tokens": [tokens for _, tokens in own["experts"]],
                "chosen_together": pairs[name].tolist(),
                "saturation": dict(zip(steps, (1 - a for a in until[name]), strict=True)),
                "changed": dict(zip(steps[1:], since[name], strict=True)),
            }
            for name, own in layers.items()
        }
    curves = {
        "changed since the checkpoint before": {n: (steps[1:], a) for n, a in since.items()},
        f"not those of step {run.step}": {n: (steps, a) for n, a in until.items()},
    }
    return {
        "layers": layers,
        "changes": pictures.lines(curves) if found and steps[1:] else None,
        "together": pictures.matrices(
            {name: a for name, a in pairs.items() if a.any()}, "also chosen", "expert", 3
        ),
        "attention": _attention(run, jax.tree.map(lambda a: a[:pieces], batches[0])),
    }


def by_domain(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """For each layer that several parts use, each one's load on the experts."""
    loads: dict[str, dict[str, list[float]]] = {}
    for part in parts:
        for name, layer in part["layers"].items():
            loads.setdefault(name, {})[part["name"]] = [share for share, _ in layer["experts"]]
    return {name: own for name, own in loads.items() if len(own) > 1}


def _layer(run: Run, routes: Routes, count: int) -> dict[str, Any]:
    def spelled(token: int) -> str:
        return run.tokenizer.continuing.decode([token]) or "¶"

    load_E = experts.load(routes, count)
    tokens, ids_TxK, gates_TxK = (a[:SAMPLE_TOKENS] for a in routes)
    strongest_T = np.take_along_axis(ids_TxK, gates_TxK.argmax(1)[:, None], 1)[:, 0]
    sample = zip(tokens.tolist(), strongest_T.tolist(), ids_TxK, gates_TxK, strict=True)
    return {
        "tokens": len(routes.token_ids),
        "dead": np.flatnonzero(load_E == 0).tolist(),
        "experts": [
            (share, [*map(spelled, experts.typical_tokens(routes, expert, TYPICAL_TOKENS))])
            for expert, share in enumerate(load_E)
        ],
        "sample": [
            (spelled(token), expert, [(e, g) for e, g in zip(ids, gates, strict=True) if e >= 0])
            for token, expert, ids, gates in sample
            if token >= 0
        ],
    }


def _changes(run: Run, batches: Sequence[Batch], last: dict[str, Routes]) -> tuple[Any, Any, Any]:
    """The steps and, by layer, the change in choices since the step before and until the last."""
    earlier = [step for step in saved_steps(run.directory) if step < run.step and last]
    abstract, found = source_of(run).abstract_model(run.config), {}
    for step in earlier[:: max(-(-len(earlier) // (MAX_CHECKPOINTS - 1)), 1)]:
        try:
            source = dataclasses.replace(source_of(run), step=step, model=None)
            model = read_model(source, abstract, run.mesh)
        except DamagedCheckpoint as error:  # Or a live run has deleted it.
            _log.warning("%s, and is left out.", error.fault)
        else:
            found[step] = routes_of(dataclasses.replace(run, model=model), iter(batches))
    steps, each = [*found, run.step], [*found.values(), last]
    pairs = list(itertools.pairwise(each))
    since = {n: [experts.change(a[n], b[n]) for a, b in pairs] for n in last}
    return steps, since, {n: [experts.change(a[n], last[n]) for a in each] for n in last}


def _attention(run: Run, batch: Batch) -> str | None:
    """Of the first row. A long text is cut: the weights take the square of its length."""
    is_text = "inputs" not in batch and batch["task"].kinds.endswith("text")
    batch = jax.tree.map(lambda a: a[:, :SAMPLE_TOKENS], batch) if is_text else batch
    shown: dict[str, np.ndarray] = {}
    columns = MAX_HEADS
    for key, weights in list(traces(run, batch, "attention").items())[:MAX_ATTENTION_LAYERS]:
        layer, heads = key.rpartition("/")[0], min(weights.shape[2], MAX_HEADS)
        weights_LxHxS = weights[0][slots(batch, layer, weights.shape[1])[1][0]]
        seen = 1 + np.flatnonzero(weights_LxHxS.any((0, 1))).max(initial=0)
        shown |= {f"{layer}, head {h}": weights_LxHxS[:, h, :seen].clip(0) for h in range(heads)}
        columns = 3 if heads == 3 else MAX_HEADS
    return pictures.matrices(shown, "key", "query", columns, power=0.4)


def unreported_layers(run: Run, parts: Iterable[Iterable[str]]) -> list[str]:
    """Finds the `moe` layers whose routes are not among the names that the `parts` have.

    They are counted in each outermost layer, as a plug-in may rename those inside it.
    """

    def outermost(path: str) -> str:
        return "/".join(path.split("/")[:2])

    layers = moe_layers(run.model)
    missing = collections.Counter(map(outermost, layers))
    missing -= collections.Counter(map(outermost, set().union(*parts)))
    return [path for path in layers if missing[outermost(path)]]
