"""`moe bench`."""

import dataclasses
import json

import typer

from moe_transformer.cli import options
from moe_transformer.core.native_build import build_in_background
from moe_transformer.distributed import cluster


def command(
    hparams: options.Hparams = None,
    settings: options.Settings = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Check and time this machine's kernels and collectives, a training step and decoding.

    The shapes are those of --hparams, or of a set for these devices. Exits 1 on a wrong result.
    """
    build_in_background()
    cluster.join(coordinator, processes, process_id)

    from moe_transformer.core import config as configs
    from moe_transformer.experiments.bench.measuring import bench, usual_config

    base = configs.hparams(hparams) if hparams else usual_config()
    report = bench(base.override(configs.parse_assignments(settings or ())), mesh)
    if cluster.is_leader():
        print(json.dumps({"ok": report.ok, **dataclasses.asdict(report)}) if as_json else report)
    if not report.ok:
        raise typer.Exit(1)
