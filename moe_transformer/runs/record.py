"""config.json: what a run trains, on what, and with which code."""

import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import pydantic

from moe_transformer.core.config import Experiment, flatten
from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Task
from moe_transformer.data.provenance import installed_versions
from moe_transformer.runs import migrations
from moe_transformer.runs.measured_kernels import MeasuredKernels
from moe_transformer.storage.paths import absolute, is_there, locate
from moe_transformer.storage.writing import write_atomically

FORMAT_VERSION = 2
RECORD_FILE = "config.json"
TOKENIZER_FOLDER, PLUG_INS_FOLDER, TEACHERS_FOLDER = "tokenizer", "plug_ins", "teachers"
RUN_CONTENTS = TOKENIZER_FOLDER, PLUG_INS_FOLDER, TEACHERS_FOLDER, "checkpoints", "metrics.jsonl"
"""What a run that is made from another may have, besides its record."""
_LIBRARIES = (
    *("moe-transformer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"),
    *("numpy", "sentencepiece"),
)


class PlugIn(pydantic.BaseModel, frozen=True):
    file: str | None
    """None for a notebook's."""
    source: str
    """A digest of the statements that it may reach."""


class PlugIns(pydantic.BaseModel, frozen=True):
    folder: str
    """That of the files' copy, in the run."""
    files: dict[str, str]
    """The SHA-256 of each."""
    entries: dict[str, PlugIn]
    """Those that the run names, by their kind and name, as in "router mine"."""
    results: dict[str, str | None]
    """For each thing that they take part in, a digest of what they did, if that could be found."""
    environment: str
    """A digest of this package, the libraries and the machine, on which `results` depend too."""


class Record(pydantic.BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    problem: str | None
    """None in an imported run that has not trained yet."""
    data: str | None
    """The absolute `--data` path or URL that the run last trained on."""
    fingerprint: dict[str, str]
    tasks: list[dict[str, Any]]
    """What the model was built for: each task's name, modalities, classes and image shapes."""
    config: dict[str, dict[str, Any]]
    history: list[dict[str, Any]]
    """From each `step` on: the `commit`, the library `versions`, and the settings `changed`."""
    origin: dict[str, Any] = {}
    """Its weights' source, if not the seed: `imported`, `forked`, `staged` and so on."""
    kernels: MeasuredKernels = MeasuredKernels()
    size: dict[str, int] = {}
    """`params_total`, `params_active` and `flops_per_token`, once they have been counted."""
    plug_ins: PlugIns | None = None
    replaced_built_ins: list[str] | None = []
    """The plug-ins that it uses under a built-in's name, as in "router top_k". None is unknown."""
    batch_source: str | None = None
    """The class of the `batches` that a script trained it on, in place of its problem's."""
    reads_anew: str | None = None
    """How its data will be read otherwise than so far. Its next start moves that to `history`."""

    def model_tasks(self) -> tuple[Task, ...]:
        return tuple(map(Task.from_dict, self.tasks))

    def derived(self, how: str, source: Path, **facts: Any) -> dict[str, Any]:
        """The `origin` of a run that is made from this one. The latest entry is the last.

        One that takes the place of another of its kind holds that as `earlier`.
        """
        earlier = {name: entry for name, entry in self.origin.items() if name != how}
        if how in self.origin:
            facts["earlier"] = self.origin[how]
        return earlier | {how: {"source": str(absolute(source)), **facts}}

    def first_step(self) -> int:
        """The steps before it were another run's."""
        is_fork = list(self.origin)[-1:] == ["forked"]
        return self.origin["forked"]["step"] if is_fork else 0

    def config_at(self, step: int) -> Experiment:
        """The settings under which the step after `step` was taken."""
        settings = flatten(self.config)
        for entry in reversed([entry for entry in self.history if entry["step"] > step]):
            for key, (before, _) in entry["changed"].items():
                if key.count(".") == 1 and key.startswith("rules."):  # All its entries, in order.
                    settings = {k: v for k, v in settings.items() if not k.startswith(f"{key}.")}
                    settings |= flatten(json.loads(before), f"{key}.")
                else:
                    settings[key] = before
        # An entry that a mapping did not have yet is None.
        present = {k: v for k, v in settings.items() if v is not None or k.count(".") < 2}
        return Experiment(Experiment(present).to_dict())

    def write(self, run_dir: Path) -> None:
        write_atomically(run_dir / RECORD_FILE, [self.model_dump_json(indent=2).encode(), b"\n"])


def read_record(run_dir: Path) -> Record:
    path = run_dir / RECORD_FILE
    if not path.is_file():
        cause = f"it has no {RECORD_FILE}" if run_dir.exists() else "it does not exist"
        raise UserError(f"{run_dir} is not a run directory: {cause}.")
    return read_record_file(path)


def read_record_file(path: Path) -> Record:
    if not path.is_file():
        raise UserError(f"there is no file {path}.")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            return Record(**migrations.upgraded(fields))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{path} is damaged, or is not a run's config: {cause}") from None
    raise UserError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade moe-transformer."
    )


def stored_data(record: Record) -> Path | None:
    if record.data and not is_there(locate(record.data)):
        raise UserError(f"the run's data is no longer at {record.data}. Give its place as --data.")
    return locate(record.data) if record.data else None


def environment() -> dict[str, Any]:
    versions = installed_versions(_LIBRARIES)
    return {"commit": _commit(), "versions": {"python": platform.python_version(), **versions}}


def _commit() -> str | None:
    """Of the checkout that holds this file, or else of the git URL that it was installed from."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
        except FileNotFoundError:
            return None
    origin = importlib.metadata.distribution("moe-transformer").read_text("direct_url.json")
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
