"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from moe_transformer.registry import load_user_dir


def _load(folders: list[Path] | None) -> None:
    for folder in folders or ():
        load_user_dir(folder)


UserDir = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", callback=_load, help="A folder of plug-ins. Repeatable."),
]
RunDir = Annotated[Path, typer.Option(metavar="DIR", help="The run directory.")]
Problem = Annotated[str | None, typer.Option(metavar="NAME", help="See `moe list problems`.")]
Data = Annotated[Path | None, typer.Option(metavar="PATH", help="The problem's file or folder.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable."),
]
Mesh = Annotated[
    str | None,
    typer.Option(metavar="AXES", help="Such as data=2,expert=4. By default all devices are data."),
]
Step = Annotated[int | None, typer.Option(help="Which checkpoint. By default the newest.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
