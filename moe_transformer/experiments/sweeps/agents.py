"""The same sweeps under `wandb sweep` and `wandb agent`."""

import json
import os
import re
import signal
from collections.abc import Sequence

import yaml

from moe_transformer.core.errors import UserError
from moe_transformer.experiments.sweeps.definition import Definition
from moe_transformer.experiments.sweeps.ledger import FOLDER_NAME
from moe_transformer.experiments.sweeps.recipe import recipe
from moe_transformer.experiments.sweeps.validation import validate
from moe_transformer.training import train


def wandb_yaml(definition: Definition, flags: Sequence[str]) -> str:
    """With a command that runs `moe trial` with these flags."""
    validate(definition)
    command = ["${env}", "${interpreter}", "-m", "moe_transformer", "trial", *flags, "${args_json}"]
    metric = definition.metric.model_dump(exclude_none=True)
    fields = definition.to_dict() | {"metric": metric, "command": command}
    return yaml.safe_dump(fields, sort_keys=False)


def run_trial(values: str, out: str, mesh: str | None) -> None:
    """`values` is the agent's JSON. The run directory is named for the agent's run."""
    if not re.fullmatch(FOLDER_NAME, name := os.environ.get("WANDB_RUN_ID", "")):
        raise UserError("moe trial is for `wandb agent`, which sets WANDB_RUN_ID. Use moe sweep.")
    try:
        config, problem, data = recipe(dict(json.loads(values)))
    except (json.JSONDecodeError, TypeError):
        raise UserError(f"{values[:80]} is not a JSON object of a sweep's values.") from None
    try:
        train(config, f"{out}/{name}", problem=problem, data=data, mesh=mesh, wandb="online")
    except SystemExit as stop:
        # The agent stops a trial by SIGTERM, counts 143 as a failure, and quits after five.
        if stop.code != 128 + signal.SIGTERM:
            raise
