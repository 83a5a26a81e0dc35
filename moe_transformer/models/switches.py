"""Refuses a setting that was given, and that nothing would read because its switch is off.

A section's switch is the choice of a layer, router, objective or problem that lists it. A single
setting names its own, by `Needs`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from flax import nnx

from moe_transformer.core.config import (
    Affects,
    Experiment,
    affects,
    lineage,
    missing_switch,
    section_name,
)
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import logical_axes, path_of
from moe_transformer.core.registry import is_built_in, plug_ins_named, register
from moe_transformer.layers import Layer
from moe_transformer.layers.moe.layer import WithExperts
from moe_transformer.models.layer_kinds import layer_kinds
from moe_transformer.models.layer_string import parse
from moe_transformer.models.model import Model, body

_CHOSEN_BY = {
    "router": "moe.router={}",
    "expert": "moe.expert={}",
    "layer": "the layer {} in model.layers",
    "residual": "model.residual={}",
    "model": "model.name={}",
    "objective": "train.objective={}",
    "problem": "--problem {}",
}
_LAYER_STRINGS = "model.layers", "model.encoder_layers"


def require_switches(
    config: Experiment, problem: str | None = None, inherited: Experiment | None = None
) -> None:
    """`inherited` has further values that the user did not give now, such as a stored run's."""
    for key, switch in idle_settings(config, problem, inherited).items():
        raise without_switch(key, switch)


def without_switch(key: str, switch: str) -> UserError:
    return UserError(f"{key} has no effect without {switch}. Add that, or leave {key} out.")


def idle_settings(
    config: Experiment, problem: str | None = None, inherited: Experiment | None = None
) -> dict[str, str]:
    """The given settings that nothing reads, each with its switch.

    One that was read before a later change turned its switch off, as for a baseline, is not idle.
    """
    *derived, root = lineage(config)
    given = set(root.differences(config))
    given &= set(inherited.differences(config)) if inherited else given
    idle = _unread(config, given, problem)
    for earlier in [*derived[1:], root] if idle else ():
        with contextlib.suppress(UserError):  # A step on the way need not describe a model.
            idle = {key: idle[key] for key in _unread(earlier, set(idle), problem)}
    if given.intersection(_LAYER_STRINGS):
        for _, own in _layers(config):
            for key in config.differences(own):  # What its brackets give.
                if switch := missing_switch(own, key):
                    idle[key] = switch
    return idle


def require_dense(config: Experiment, model: Model) -> None:
    """Under `moe.dense_twin`, refuses a model in which a plug-in has kept experts."""
    for keys, part in nnx.iter_modules(model) if config.moe.dense_twin else ():
        if isinstance(part, WithExperts):
            remains = part.config.dense_twin  # Or its own brackets asked for experts.
        else:
            is_foreign = isinstance(part, Layer) and not is_built_in(type(part))
            own = logical_axes(part) if is_foreign else {}
            remains = any("experts" in axes and "/" not in path for path, axes in own.items())
        if remains:
            raise UserError(
                f"moe.dense_twin=true leaves the experts of {path_of(keys)} as they are, since a "
                "plug-in makes them. Have it make its moe by `build`, or give it its own `build`."
            )


def _unread(config: Experiment, keys: set[str], problem: str | None) -> dict[str, str]:
    if not keys:
        return {}
    layers = list(_layers(config))
    objective = register.objective[config.train.objective]
    read = {*body(config).sections_used(config)}
    read.update(objective.sections_used(config) if hasattr(objective, "sections_used") else ())
    unread = {}
    for key in sorted(keys):
        section = register.section[key.partition(".")[0]]
        readers = [own for kind, own in layers if section in kind.sections_used(own)] or [config]
        switches = [missing_switch(own, key) for own in readers]
        is_read = section in read or affects(key) is Affects.METHOD
        switch = None if is_read else _section_switch(config, section, problem)
        if switch := switch or (switches[0] if all(switches) else None):
            unread[key] = switch
    return unread


def _layers(config: Experiment) -> Iterator[tuple[type[Layer], Experiment]]:
    for layers in filter(None, (config.model.layers, config.model.encoder_layers)):
        yield from layer_kinds(config, parse(layers))


def _section_switch(config: Experiment, section: Any, problem: str | None) -> str | None:
    """What would make an unread section count. None if something may read it without saying so."""
    plug_in_kinds = {key.split()[0] for key in plug_ins_named(config.to_dict(), problem)}
    for kind, choice in _CHOSEN_BY.items():
        entries = getattr(register, kind)
        owners = [name for name in entries if section in getattr(entries[name], "sections", ())]
        if not owners:
            continue
        if kind == "problem":  # The parts of a mixture or a blend read the settings too.
            may_be_read = not problem or problem in owners or hasattr(entries[problem], "parts")
            may_be_read |= "problem" in plug_in_kinds or "metric" in plug_in_kinds
        elif kind == "objective":
            # An objective also scores the problems that are meant for it.
            scored = {
                getattr(register.problem[name], "objective", None) for name in register.problem
            }
            is_scoring = not problem and not scored.isdisjoint(owners)
            may_be_read = "objective" in plug_in_kinds or is_scoring
        else:
            may_be_read = bool(plug_in_kinds - {"problem", "tokenizer", "hparams", "section"})
        owners.sort(key=lambda name: name != section_name(section))
        return None if may_be_read else choice.format(" or ".join(owners[:3]))
    return None
