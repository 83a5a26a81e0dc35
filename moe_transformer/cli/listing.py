"""`moe list`."""

import json
from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import register

_KINDS = {
    "problems": register.problem,
    "readers": register.reader,
    "hparams": register.hparams,
    "models": register.model,
    "layers": register.layer,
    "routers": register.router,
    "residuals": register.residual,
    "optimizers": register.optimizer,
    "objectives": register.objective,
    "rewards": register.reward,
    "families": register.family,
    "sweeps": register.sweep,
}


def command(
    kind: Annotated[str, typer.Argument(help=", ".join(_KINDS))],
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """List the registered names of one kind."""
    if kind not in _KINDS:
        raise UserError(f"there is no list of {kind}. {suggest(kind, _KINDS)}")
    names = list(_KINDS[kind])
    if as_json:
        print(json.dumps(names))
        return
    for name in names:
        summary = (_KINDS[kind][name].__doc__ or "").strip().partition("\n")[0]
        print(f"{name:{max(map(len, names))}}  {summary}".rstrip())
