"""The `moe` command. A command imports what it runs only when it runs, so `--help` is quick."""

import gc
import sys

import typer

from moe_transformer.cli import (
    average,
    bench,
    chat,
    check,
    compare,
    decode,
    evaluate,
    export_hf,
    fork,
    import_hf,
    listing,
    plan,
    prepare,
    prune,
    quantize,
    report,
    scaling,
    score,
    show,
    sweep,
    train,
    trial,
    upcycle,
)
from moe_transformer.cli.notices import hide_orbax_echoes, show_notices
from moe_transformer.cli.options import reading_runs
from moe_transformer.core.caches import keep_compiled_programs
from moe_transformer.core.errors import TrainingError, UserError, is_disk_full
from moe_transformer.distributed import cluster

_app = typer.Typer(
    help="Train, evaluate and decode mixture-of-experts models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_app.command("list")(listing.command)
_app.command("show")(show.command)
_app.command("check")(check.command)
_app.command("bench")(bench.command)
_app.command("plan")(plan.command)
_app.command("prepare")(prepare.command)
_app.command("train")(reading_runs(train.command))
_app.command("eval")(reading_runs(evaluate.command))
_app.command("decode")(reading_runs(decode.command))
_app.command("chat")(reading_runs(chat.command))
_app.command("score")(reading_runs(score.command))
_app.command("sweep")(reading_runs(sweep.command))
_app.command("trial")(reading_runs(trial.command))
_app.command("compare")(compare.command)
_app.command("scaling")(scaling.command)
_app.command("prune")(reading_runs(prune.command))
_app.command("quantize")(reading_runs(quantize.command))
_app.command("report")(reading_runs(report.command))
_app.command("fork")(reading_runs(fork.command))
_app.command("average")(reading_runs(average.command))
_app.command("import-hf")(import_hf.command)
_app.command("export-hf")(reading_runs(export_hf.command))
_app.command("upcycle")(reading_runs(upcycle.command))


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # The process is ours, and not a calling program's.
        gc.set_threshold(200_000, 30, 30)  # Importing and tracing make many objects that live long.
        keep_compiled_programs()
        hide_orbax_echoes()
    show_notices()
    with cluster.leaving():
        try:
            _app(arguments, prog_name="moe")
        except (UserError, TrainingError, OSError) as error:
            is_full = isinstance(error, OSError) and is_disk_full(error)
            hint = ". The disk is full. What was saved is kept: make room, and run this again."
            print(f"error: {error}{hint * is_full}", file=sys.stderr)
            sys.exit(1 if isinstance(error, TrainingError) else 2)
