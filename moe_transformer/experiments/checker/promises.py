"""The table of promises, and the check that runs it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from moe_transformer.core.config import Experiment, flatten
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import register
from moe_transformer.experiments.checker import step_promises
from moe_transformer.experiments.checker.alive import alive
from moe_transformer.experiments.checker.building import configure
from moe_transformer.experiments.checker.cached import cached_equals_full
from moe_transformer.experiments.checker.causal import causal
from moe_transformer.experiments.checker.excused import has_unexcused
from moe_transformer.experiments.checker.failures import Broken, Untested, case
from moe_transformer.experiments.checker.flops import flops
from moe_transformer.experiments.checker.mesh import mesh_blind
from moe_transformer.experiments.checker.padding import padding_blind
from moe_transformer.experiments.checker.placement import any_length, batch_blind, packing_blind
from moe_transformer.experiments.checker.report import CheckReport, Finding
from moe_transformer.experiments.checker.steps import SMALL_MODEL, Steps
from moe_transformer.experiments.checker.subject import Mode, Subject
from moe_transformer.models.layer_kinds import declared_breaks


class Promise(NamedTuple):
    test: Callable[[Subject], str | None]
    """Raises `Broken` with the smallest failing case. It may return a remark."""
    causal_only: bool = False


PROMISES = {
    "causal": Promise(causal, causal_only=True),
    "cached_equals_full": Promise(cached_equals_full, causal_only=True),
    "padding_blind": Promise(padding_blind),
    "packing_blind": Promise(packing_blind),
    "batch_blind": Promise(batch_blind),
    "mesh_blind": Promise(mesh_blind),
    "alive": Promise(alive),
    "any_length": Promise(any_length),
    "flops": Promise(flops),
}
STEP_PROMISES: dict[str, dict[str, Callable[[Steps], str | None]]] = {
    "model.residual": {
        "stacking_blind": functools.partial(step_promises.stacking_blind, Steps.gradients),
        "remat_blind": step_promises.remat_blind,
    },
    "train.optimizer": {
        "stacking_blind": functools.partial(step_promises.stacking_blind, step_promises.updates),
        "mesh_blind": functools.partial(step_promises.mesh_blind, step_promises.updates),
        "resumes": step_promises.resumes,
    },
    "train.objective": {
        "padding_blind": step_promises.padding_blind,
        "accumulation_blind": step_promises.accumulation_blind,
        "mesh_blind": functools.partial(step_promises.mesh_blind, Steps.gradients),
    },
}
"""By the setting that chooses the part. A residual rule also keeps a layer's promises."""


def check(
    *,
    layer: str | None = None,
    router: str | None = None,
    residual: str | None = None,
    optimizer: str | None = None,
    objective: str | None = None,
    hparams: str | Experiment | None = None,
    settings: Mapping[str, Any] | None = None,
) -> CheckReport:
    """Tests the promises of one of: a layer string, a registered part, or a set's model.

    In a test, write `check(layer="mine").assert_ok()`.
    """
    parts = {"model.residual": residual, "train.optimizer": optimizer, "train.objective": objective}
    names = [name for name in (layer, router, *parts.values()) if name is not None]
    if len(names) + (hparams is not None) != 1:
        raise UserError(
            "give exactly one of --layer, --router, --residual, --optimizer, --objective and "
            "--hparams."
        )
    if not all(isinstance(name, str) for name in names):
        raise UserError("give the name under which it is registered, as a string.")
    # By default an accelerator rounds float32 operands by more than the tolerance.
    with jax.default_matmul_precision("highest"):
        if chosen := {setting: name for setting, name in parts.items() if name is not None}:
            return _check_part(*chosen.popitem(), settings or {})
        title, config = configure(layer, router, hparams, settings or {})
        return CheckReport(title, _check_layers(config, whole_model=hparams is not None))


def _check_layers(config: Experiment, *, whole_model: bool) -> dict[str, Finding]:
    subject = _built(lambda: Subject(config, whole_model))
    if isinstance(subject, Finding):
        return dict.fromkeys(PROMISES, subject)
    reasons = _reasons(subject)
    return {name: _finding(name, subject, reasons.get(name)) for name in PROMISES}


def _check_part(setting: str, name: str, settings: Mapping[str, Any]) -> CheckReport:
    config = Experiment(flatten(SMALL_MODEL) | flatten(settings, keep_empty=True) | {setting: name})
    kind, promises = setting.partition(".")[2], STEP_PROMISES[setting]
    findings = _check_layers(config, whole_model=False) if kind == "residual" else {}
    steps = _built(lambda: Steps(config, register.tokenizer["bytes"]()))
    reasons = getattr(getattr(register, kind)[name], "breaks", {})
    for promise, test in promises.items():
        run = functools.partial(test, steps)
        findings[promise] = steps if isinstance(steps, Finding) else _run(run, reasons.get(promise))
    return CheckReport(f"{kind} {name}", findings)


def _built(build: Callable[[], Any]) -> Any:
    """Returns what it builds or, unless the fault is in the user's settings, a `Finding`."""
    try:
        with case("while it was built"):
            return build()
    except Broken as broken:
        if isinstance(broken.__cause__, UserError):
            raise broken.__cause__ from None
        return Finding("broken", str(broken))


def _reasons(subject: Subject) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for owner, name, reason in declared_breaks(subject.module):
        if name not in PROMISES:
            raise UserError(
                f"{owner}.breaks names {name}, which is not a promise. {suggest(name, PROMISES)}"
            )
        reasons.setdefault(name, reason.rstrip("."))
    return reasons


def _finding(name: str, subject: Subject, reason: str | None) -> Finding:
    """A declaration excuses only its own layer, so the others are tested again without that."""
    found = _test(PROMISES[name], subject, reason)
    if found.result == "declared" and has_unexcused(subject.module, name):
        others = _test(PROMISES[name], subject.without(name), None)
        if others.result == "broken":
            return Finding("broken", f"{others.detail}, without the layers that declare it")
    return found


def _test(promise: Promise, subject: Subject, reason: str | None) -> Finding:
    if promise.causal_only and Mode() in subject.refusals:
        return Finding("refused", subject.refusals[Mode()])
    found = _run(lambda: promise.test(subject), reason)
    if found.result != "kept" or promise.causal_only:
        return found
    refusals = (f"refuses {'' if m.causal else 'non-'}causal stacks" for m in subject.refusals)
    return Finding("kept", "; ".join(filter(None, [found.detail, *refusals])))


def _run(test: Callable[[], str | None], reason: str | None) -> Finding:
    try:
        with case():
            remark = test()
    except Untested as why:
        return Finding("untested", str(why))
    except Broken as broken:
        if reason is None or broken.crashed:
            return Finding("broken", str(broken))
        return Finding("declared", f"{reason}: {broken}")
    if reason is not None:
        return Finding("unconfirmed", f"{reason}: declared, but no case showed it")
    return Finding("kept", remark or "")
