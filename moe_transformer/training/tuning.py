"""Chooses a step's kernels by measuring them on its devices, at its shapes."""

import logging
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from moe_transformer.distributed import cluster
from moe_transformer.errors import TrainingError
from moe_transformer.kernels.contest import Contest, Outcome, hold, winner

_log = logging.getLogger(__name__)


def tune(
    contests: Mapping[str, Contest],
    recorded: Mapping[str, str],
    mesh: Mesh,
    options: Mapping[str, Any],
) -> dict[str, str]:
    """The winner of each case. A recorded one stands while it is a candidate. All must call it."""
    cluster.require_same({case: list(contest.candidates) for case, contest in contests.items()})
    chosen = {}
    for case, contest in contests.items():
        if len(contest.candidates) == 1 or recorded.get(case) in contest.candidates:
            chosen[case] = min(contest.candidates, key=lambda name: name != recorded.get(case))
            _log.info(f"{case}: {chosen[case]}{', as recorded' * (len(contest.candidates) > 1)}")
            continue
        hint = ". If it hangs, set moe.exchange=padded" * contest.on_mesh
        _log.info(f"measuring {case}{hint}")
        outcomes = hold_everywhere(contest, mesh, options)
        if not (best := winner(outcomes)):
            faults = "".join(f"\n  {name} {outcome}" for name, outcome in outcomes.items())
            raise TrainingError(f"no kernel works for {case}:{faults}\nPlease report `moe bench`.")
        for name, outcome in outcomes.items():
            level = logging.WARNING if outcome.is_wrong else logging.INFO
            _log.log(level, f"  {name} {'wins' if name == best else 'loses'}: it {outcome}")
        chosen[case] = best
    return chosen


def hold_everywhere(contest: Contest, mesh: Mesh, options: Mapping[str, Any]) -> dict[str, Outcome]:
    """Each candidate's worst outcome on any process, so that all agree."""
    with jax.set_mesh(mesh) if contest.on_mesh else jax.default_device(mesh.local_devices[0]):
        everyones = cluster.gather(hold(contest, options))
    each = {name: [Outcome(*own[name]) for own in everyones] for name in contest.candidates}
    return {n: max(own, key=lambda o: (o.is_wrong, o.fault, o.seconds)) for n, own in each.items()}
