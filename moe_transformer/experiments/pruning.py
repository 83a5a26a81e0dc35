"""`moe prune`: keeps the best experts of each layer, as a new run."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_transformer.core.config import Experiment, flatten
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.progress import progress
from moe_transformer.core.registry import register
from moe_transformer.evaluation.scores import batch_totals, fit_to_problem, open_data
from moe_transformer.experiments.expert_usage import expert_usage, moe_layers
from moe_transformer.experiments.reports.routing_analysis import first_batches
from moe_transformer.interop.settings import spell_layers
from moe_transformer.layers.moe.layer import MoE
from moe_transformer.models import Batch, abstract_model
from moe_transformer.models.by_layer import for_each, layer_variables, placeholders, shared_modules
from moe_transformer.models.layer_string import Blocks, parse
from moe_transformer.models.lora import LoRAConfig, without_adapters
from moe_transformer.models.rules import unquantized
from moe_transformer.routing import TopK, ZeroExperts
from moe_transformer.runs import Run
from moe_transformer.runs.creation import create_run
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.folders import require_vacant
from moe_transformer.runs.record import environment, read_record
from moe_transformer.runs.run import as_run, source_of
from moe_transformer.storage.paths import absolute, locate, run_path

_log = logging.getLogger(__name__)
CRITERIA, RANDOM_DRAWS = ("frequency", "saliency"), 3
_REPLACED = "num_experts", "masked_experts", "num_groups", "groups_per_token"


def prune(
    run: Run | str | Path,
    out: str | Path,
    *,
    keep: int,
    by: str = "frequency",
    problem: str | None = None,
    data: str | Path | None = None,
    table: bool = True,
) -> dict[str, Any]:
    """Makes a run at step 0. Returns the experts `kept`, and the `losses` at several counts.

    `frequency` is how often an expert is chosen, and `saliency` the mean norm of its gated output
    when it is (Lasby et al., 2025). Both are taken on the start of the training split, and the
    losses on that of the validation split. Those take many passes, and come after the run is
    written. Without `table` there are none.
    """
    if by not in CRITERIA:
        raise UserError(f"--by {by} is not known. {suggest(by, CRITERIA)}")
    require_vacant(out := run_path(out))
    run = as_run(run)
    layers = moe_layers(run.model)
    if not layers:
        raise UserError(f"{run.directory} has no moe layer to prune.")
    least = max(min(own.router.k, own.config.k) for own in layers.values())
    most = min(own.config.num_experts for own in layers.values())
    if not least <= keep <= most:
        raise UserError(f"--keep {keep}: use {least} to {most}, or fewer with --set moe.k=N.")
    config = _pruned_config(run.config, layers, keep)
    _require_prunable(run, config, keep)
    fitted = fit_to_problem(run, problem, data)
    dataset = open_data(fitted, "train", problem, data)

    def batches(split: str) -> list[Batch]:
        own = [part for part in dataset.parts() if split in part.splits]
        return [batch for part in own for batch in first_batches(fitted, part, split)]

    calibration = batches("train")
    ranked = _ranked(fitted, calibration, by)
    kept = {path: np.sort(order[:keep]) for path, order in ranked.items()}
    kept_ids = {path: ids.tolist() for path, ids in kept.items()}
    record = read_record(run.directory)
    calibrated_on = {
        "problem": problem or record.problem,
        "data": str(absolute(locate(data))) if data else record.data,
        "fingerprint": dataset.fingerprint()["train"],
        "tokens": sum(int(np.count_nonzero(batch["segments"])) for batch in calibration),
    }
    how = {"keep": keep, "by": by, "kept": kept_ids, "calibration": calibrated_on}
    _write(run, out, config, kept, how)
    _log.info(f"step {run.step} of {run.directory} is step 0 of {out}, with {keep} experts a layer")
    counts = sorted({keep, most, *(n for n in (most >> i for i in range(1, 4)) if n >= least)})
    losses = []
    if table:
        losses = _losses(
            fitted, batches("validation") or calibration, ranked, counts[::-1], by, keep
        )
    return {"kept": kept_ids, "losses": losses}


def _require_prunable(run: Run, pruned: Experiment, keep: int) -> None:
    model = abstract_model(pruned, run.tokenizer.vocab_size, run.model.tasks)
    for path, layer in moe_layers(model).items():
        has_groups = isinstance(layer.router, TopK) and layer.router.groups.count > 1
        if layer.config.num_experts != keep or layer.config.masked_experts or has_groups:
            raise UserError(
                f"{path} cannot be pruned: the layer around it sets the number, the mask or the "
                "groups of its experts. Leave those to the run's own settings."
            )


def _ranked(run: Run, batches: Sequence[Batch], by: str) -> dict[str, np.ndarray]:
    """Each layer's experts, the best first."""
    ranked = {}
    for path, (choices_E, norms_E) in expert_usage(run, batches, norms=by == "saliency").items():
        if not choices_E.any():
            raise UserError(
                f"the experts of {path} cannot be ranked, as no token was seen to choose one. "
                "Either this data does not reach the layer, or a plug-in replaces MoE.__call__."
            )
        scores_E = choices_E if by == "frequency" else norms_E / choices_E.clip(1)
        ranked[path] = np.argsort(-scores_E, kind="stable")
    return ranked


def _losses(
    run: Run,
    batches: Sequence[Batch],
    ranked: Mapping[str, np.ndarray],
    counts: Sequence[int],
    by: str,
    keep: int,
) -> list[dict[str, Any]]:
    """With the others masked, by a variable, so that one program serves every choice.

    The groups and the capacity are those of a pruned run. The `counts` descend.
    """
    model, rng = nnx.clone(run.model), np.random.default_rng(0)

    def loss(orders: Mapping[str, np.ndarray], count: int) -> float:
        for layer, paths in list(shared_modules(model)):
            if not isinstance(layer, MoE):
                continue
            layer.router.masked = for_each(paths, lambda path: np.argsort(orders[path]) >= count)
            if layer.capacity:
                layer._share_slots(count)
            if isinstance(layer.router, TopK) and count <= max(keep, counts[0] - 1):
                layer.router.groups = dataclasses.replace(layer.router.groups, count=1, per_token=1)
        with jax.set_mesh(run.mesh):
            totals = []
            for batch in batches:
                totals.append(jax.device_get(batch_totals(model, batch)))
                bar.update()
        nats, _, tokens = np.sum(totals, 0)
        return float(nats / tokens)

    draws = [
        {p: rng.permutation(len(own)) for p, own in ranked.items()} for _ in range(RANDOM_DRAWS)
    ]
    passes = len(counts) * (1 + RANDOM_DRAWS) * len(batches)
    with progress("comparing with random choices", "batches", total=passes) as bar:
        return [
            {
                "experts": n,
                by: loss(ranked, n),
                "random": float(np.mean([loss(d, n) for d in draws])),
            }
            for n in counts
        ]


def _pruned_config(config: Experiment, layers: Mapping[str, MoE], keep: int) -> Experiment:
    def plain(blocks: Blocks) -> Blocks:
        def own(spec: Any) -> Any:
            is_moe = issubclass(register.layer[spec.name], MoE)
            kept = (s for s in spec.settings if not is_moe or s[0].split(".")[-1] not in _REPLACED)
            return dataclasses.replace(spec, settings=tuple(kept), inner=plain(spec.inner))

        return tuple(tuple(map(own, specs)) for specs in blocks)

    changes: dict[str, Any] = {
        "moe": config.moe.fine_grained() | {"num_experts": keep, "masked_experts": ()}
    }
    changes["moe"]["k"] = min(changes["moe"]["k"], keep)
    settings = flatten(config.to_dict())
    for key in ("model.layers", "model.encoder_layers", "mtp.layers"):
        if (text := settings.get(key)) and plain(parse(text)) != parse(text):
            changes[key] = spell_layers(plain(parse(text)))
    for name in ("top_k", "sigmoid"):
        if getattr(config, name).num_groups > 1:
            _log.warning(
                "the experts that are kept form no groups, so a token may use any of them."
            )
            changes[name] = {"num_groups": 1, "groups_per_token": 1}
    for own in layers.values():
        if isinstance(own.router, ZeroExperts) and not config.zero_experts.count:
            changes["zero_experts.count"] = own.router.num_experts - own.config.num_experts
    pruned = without_adapters(config.override(changes))
    return unquantized(pruned) if config[LoRAConfig].rank else pruned  # Adapters merge into floats.


def _write(
    run: Run, out: Path, config: Experiment, kept: Mapping[str, np.ndarray], how: Any
) -> None:
    record, sizes = read_record(run.directory), (run.tokenizer.vocab_size, run.model.tasks)
    old = abstract_model(run.config, *sizes)
    _, weights = source_of(run).merged(keeps_packed=True)
    new, old_variables, layers = (
        abstract_model(config, *sizes),
        layer_variables(old),
        moe_layers(old),
    )
    chosen: dict[str, Deferred] = {}
    for path, like in placeholders(new).items():
        chosen[path], layer = weights[path], next((p for p in kept if path.startswith(f"{p}/")), "")
        if layer and weights[path].shape != like.shape:
            axes = old_variables[path].get_metadata().get("axes", [None])
            axis = 0 if axes[0] == "experts" else -1
            zero_experts = np.arange(layers[layer].config.num_experts, weights[path].shape[axis])
            take = functools.partial(
                np.take, indices=np.append(kept[layer], zero_experts), axis=axis
            )
            shape = take(np.broadcast_to(False, weights[path].shape)).shape
            chosen[path] = weights[path].map(take, weights[path].dtype, *shape)
        if chosen[path].shape != like.shape:
            raise UserError(f"{path} cannot be cut to {like.shape} by its experts.")
    fields = {
        "config": config.to_dict(),
        "history": [
            {"step": 0, **environment(), "changed": Experiment(record.config).differences(config)}
        ],
        "origin": record.derived("pruned", run.directory, step=run.step, **how),
    }
    create_run(out, record.model_copy(update=fields), run.tokenizer, chosen)
