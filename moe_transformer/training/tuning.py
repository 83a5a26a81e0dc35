"""Chooses a step's kernels by measuring them on its devices, at its shapes."""

import logging
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from moe_transformer.core.errors import TrainingError
from moe_transformer.distributed import cluster
from moe_transformer.kernels import choices
from moe_transformer.kernels.contest import Contest, Outcome, hold, winner

_log = logging.getLogger(__name__)
HANG_HINT = ". If it hangs, set moe.exchange=padded"


def tune(
    contests: Mapping[str, Contest],
    recorded: Mapping[str, str],
    mesh: Mesh,
    options: Mapping[str, Any],
) -> dict[str, str]:
    """The winner of each case, and the faults to remember. Every process must call it."""
    cluster.require_same({case: list(contest.candidates) for case, contest in contests.items()})
    chosen, kind = {}, mesh.devices.flat[0].device_kind
    for case, contest in contests.items():
        *_, portable = names = list(contest.candidates)
        if len(names) == 1:
            _log.info(f"{case}: {portable}")
            continue
        _log.info(f"measuring {case}{HANG_HINT * contest.on_mesh}")
        # The hosts, the drivers or the libraries may have changed since it won.
        if (before := recorded.get(case, "")) in names:
            pair = contest._replace(
                candidates={n: contest.candidates[n] for n in (before, portable)}
            )
            if not hold_everywhere(pair, mesh, options)[before].fault:
                _log.info(f"  {before} stays, as recorded")
                chosen[case] = before
                continue
        outcomes = hold_everywhere(contest, mesh, options)
        chosen[case] = best = winner(outcomes) or portable
        if outcomes[best].is_wrong:
            faults = "".join(f"\n  {name} {outcome}" for name, outcome in outcomes.items())
            raise TrainingError(f"no kernel works for {case}:{faults}\nPlease report `moe bench`.")
        for name, outcome in outcomes.items():
            level = logging.WARNING if outcome.is_wrong else logging.INFO
            _log.log(level, f"  {name} {'wins' if name == best else 'loses'}: it {outcome}")
            if outcome.is_wrong or (outcome.fault and contest.on_mesh):
                chosen[choices.fault_key(name, kind)] = outcome.fault
    choices.remember_faults({**recorded, **chosen})
    return chosen


def hold_everywhere(contest: Contest, mesh: Mesh, options: Mapping[str, Any]) -> dict[str, Outcome]:
    """Each candidate's worst outcome on any process, so that all agree."""
    with jax.set_mesh(mesh) if contest.on_mesh else jax.default_device(mesh.local_devices[0]):
        everyones = cluster.gather(hold(contest, options))
    each = {name: [Outcome(*own[name]) for own in everyones] for name in contest.candidates}
    return {n: max(own, key=lambda o: (o.is_wrong, o.fault, o.seconds)) for n, own in each.items()}
