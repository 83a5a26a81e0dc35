"""The table of promises, and the check that runs it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError, suggest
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


def check(
    *,
    layer: str | None = None,
    router: str | None = None,
    hparams: str | Experiment | None = None,
    settings: Mapping[str, Any] | None = None,
) -> CheckReport:
    """Tests the promises on one of: a layer string, a router in a `moe` layer, a set's model.

    In a test, write `check(layer="mine").assert_ok()`.
    """
    title, config = configure(layer, router, hparams, settings or {})
    # By default an accelerator rounds float32 operands by more than the tolerance.
    with jax.default_matmul_precision("highest"):
        try:
            with case("while it was built"):
                subject = Subject(config, whole_model=hparams is not None)
        except Broken as broken:
            if isinstance(broken.__cause__, UserError):
                raise broken.__cause__ from None
            return CheckReport(title, dict.fromkeys(PROMISES, Finding("broken", str(broken))))
        reasons = _reasons(subject)
        findings = {name: _finding(name, subject, reasons.get(name)) for name in PROMISES}
    return CheckReport(title, findings)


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
    try:
        with case():
            remarks = [promise.test(subject)]
    except Untested as why:
        return Finding("untested", str(why))
    except Broken as broken:
        if reason is None or broken.crashed:
            return Finding("broken", str(broken))
        return Finding("declared", f"{reason}: {broken}")
    if reason is not None:
        return Finding("unconfirmed", f"{reason}: declared, but no case showed it")
    if not promise.causal_only:
        remarks += [f"refuses {'' if m.causal else 'non-'}causal stacks" for m in subject.refusals]
    return Finding("kept", "; ".join(filter(None, remarks)))
