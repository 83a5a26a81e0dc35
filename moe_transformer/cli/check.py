"""`moe check`."""

import dataclasses
import json
import os
from typing import Annotated

import typer

from moe_transformer.cli import options


def _simulate_devices(layer: str | None) -> str | None:
    """For the meshes. JAX reads it as it loads, which --user-dir brings about, so it is eager."""
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
    return layer


def command(
    layer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="See `moe list layers`. Or a layer string.",
            callback=_simulate_devices,
            is_eager=True,
        ),
    ] = None,
    router: Annotated[
        str | None, typer.Option(metavar="NAME", help="See `moe list routers`.")
    ] = None,
    residual: Annotated[
        str | None, typer.Option(metavar="NAME", help="See `moe list residuals`.")
    ] = None,
    optimizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="See `moe list optimizers`.")
    ] = None,
    objective: Annotated[
        str | None, typer.Option(metavar="NAME", help="See `moe list objectives`.")
    ] = None,
    hparams: options.Hparams = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Test a plug-in or a set's model for leaks, cache errors and dead weights.

    Exits 1 if it breaks a promise that it has not declared.
    """
    from moe_transformer import check
    from moe_transformer.core.config import parse_assignments

    changes = parse_assignments(settings or ())
    report = check(
        layer=layer,
        router=router,
        residual=residual,
        optimizer=optimizer,
        objective=objective,
        hparams=hparams,
        settings=changes,
    )
    print(json.dumps({"ok": report.ok, **dataclasses.asdict(report)}) if as_json else report)
    if not report.ok:
        raise typer.Exit(1)
