"""From the record of releases 1 and 2 to format 2. Checkpoints and metrics stay as they are."""

import copy
import json
import re
from typing import Any

from moe_transformer.core.registry import Registry, register

_LEGACY = "legacy_reading"
_FAULT = re.compile(r"fault of (?P<kernel>\S+) on (?P<device>.+) under JAX (?P<jax>\S+)")


def to_format_2(fields: dict[str, Any]) -> dict[str, Any]:
    fields = copy.deepcopy(fields) | {"format_version": 2}
    _drop_legacy_reading(fields)
    _convert_kernels(fields)
    _register_aliases(fields)
    # Nothing says whether a plug-in had a built-in's name.
    fields["replaced_built_ins"] = None
    return fields


def _drop_legacy_reading(fields: dict[str, Any]) -> None:
    """Release 1 had no such setting. Under it, release 2 read and ordered data as release 1 had."""
    if fields["config"]["data"].pop(_LEGACY, True) and fields["fingerprint"]:
        fields["reads_anew"] = (
            "it was trained under release 1's readers and order of rows, and goes on under today's"
        )
    for entry in fields["history"]:
        if change := entry["changed"].pop(f"data.{_LEGACY}", None):
            entry[_LEGACY] = change


def _convert_kernels(fields: dict[str, Any]) -> None:
    """They were keyed by sentences. The winners go to the history, and are measured again."""
    faults, winners = [], {}
    for sentence, value in fields.get("kernels", {}).items():
        if fault := _FAULT.fullmatch(sentence):
            faults.append({**fault.groupdict(), "reason": value})
        else:
            winners[sentence] = value
    fields["kernels"] = {"faults": faults}
    if winners:
        fields["history"][-1]["kernels"] = winners


def _register_aliases(fields: dict[str, Any]) -> None:
    """Where a plug-in had its name, release 2 called a built-in `builtin_NAME`.

    The paths in a checkpoint hold such names, so they are kept, for the runs that use one.
    """
    names = re.findall(r"\bbuiltin_(\w+)", json.dumps([fields["config"], fields["problem"]]))
    registries = [entry for entry in vars(register).values() if isinstance(entry, Registry)]
    for name in names:
        for registry in registries:
            if name in registry and name in registry.built_ins:
                registry(f"builtin_{name}")(registry.built_ins[name])
