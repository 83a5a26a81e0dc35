"""Options that several commands share."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from moe_transformer.core.plug_in_files import accept_changed_code
from moe_transformer.core.registry import load_user_dir


def _load(folders: list[Path] | None) -> list[Path] | None:
    for folder in folders or ():
        load_user_dir(folder)
    return folders


UserDir = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", callback=_load, help="A folder of plug-ins. Repeatable."),
]
# Not a Path, which would turn gs:// into gs:/.
RunDir = Annotated[str, typer.Option(metavar="DIR", help="The run directory: local, or gs://.")]
Problem = Annotated[str | None, typer.Option(metavar="NAME", help="See `moe list problems`.")]
Data = Annotated[
    str | None, typer.Option(metavar="PATH", help="The problem's file, folder, glob or URL.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable."),
]
Mesh = Annotated[
    str | None,
    typer.Option(metavar="AXES", help="Such as data=2,expert=4. By default all devices are data."),
]
Coordinator = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Join a cluster at process 0's address, or with auto on a TPU pod or under Slurm.",
    ),
]
Processes = Annotated[int | None, typer.Option(metavar="N", help="The cluster's size.")]
ProcessId = Annotated[int | None, typer.Option(metavar="I", help="This process, from 0.")]
Step = Annotated[
    str | None,
    typer.Option(metavar="N", help="A checkpoint's step, or best. By default the newest."),
]
NewRun = Annotated[str, typer.Option(metavar="DIR", help="The new run directory.")]
Ensemble = Annotated[
    list[str] | None,
    typer.Option(
        metavar="DIR", help="Another run, whose probabilities are averaged in. Repeatable."
    ),
]
Prompt = Annotated[
    str | None,
    typer.Option(help="The text to continue, or the input: a text, a class or an image's path."),
]
FromFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A prompt a line. - is standard input.")
]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="Which part of a mixture.")]
LengthPenalty = Annotated[
    float, typer.Option(help="How much a beam search favours long outputs. 0 is not at all.")
]
TopK = Annotated[int | None, typer.Option(help="Sample from the k likeliest tokens.")]
TopP = Annotated[
    float | None, typer.Option(help="Sample from the likeliest tokens that add up to p.")
]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")
]
Seed = Annotated[int, typer.Option(help="The same seed gives the same samples.")]
BatchSize = Annotated[int, typer.Option(help="Prompts to work on at once.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Wandb = Annotated[
    str | None, typer.Option(metavar="MODE", help="Also log to wandb: online or offline.")
]
Hparams = Annotated[str | None, typer.Option(metavar="NAME", help="See `moe list hparams`.")]
Scale = Annotated[
    float | None,
    typer.Option(metavar="X", help="Multiply the width and depth. Steps, batch and rate follow."),
]
Split = Annotated[str, typer.Option(help="train, validation or test.")]
Trials = Annotated[str, typer.Option(metavar="DIR", help="Where each trial gets a run directory.")]


def reading_runs(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command that opens stored runs the flag --accept-changed-code."""
    flag = typer.Option(
        "--accept-changed-code",
        help="Go on although a plug-in now computes something else, and record that in the run.",
    )

    @functools.wraps(command)
    def with_flag(accept: bool = False, **arguments: Any) -> None:
        with accept_changed_code() if accept else contextlib.nullcontext():
            command(**arguments)

    kind, annotation = inspect.Parameter.KEYWORD_ONLY, Annotated[bool, flag]
    parameters = [*inspect.signature(command).parameters.values()]
    parameters.append(inspect.Parameter("accept", kind, default=False, annotation=annotation))
    with_flag.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flag.__annotations__ = command.__annotations__ | {"accept": annotation}
    return with_flag
