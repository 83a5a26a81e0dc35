"""Reads the YAML file that lists the parts of a mixture or a blend."""

from pathlib import Path
from typing import Any

import pydantic
import yaml

from moe_transformer import UserError, register
from moe_transformer.data import Problem, locate, read_text

_MAX_CHARACTERS = 2**20
_OF_A_PART = [
    f"data.{name}" for name in ("text_key", "train_files", "validation_files", "test_files")
]


class _Part(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    problem: str
    data: str | None = None
    settings: dict[str, Any] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if "<<" in fields:
            raise ValueError("the merge key << is not supported")
        return {key: value for key, value in fields.items() if value not in ("", "~", "null")}


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, as `--set` does, so that the language `no` is not false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(
                problem="a name is given twice", problem_mark=node.start_mark
            )
        return mapping


def read_parts(whole: Problem, kind: str, weight: Any) -> dict[str, tuple[Problem, Any]]:
    """Those that the YAML file of `whole` names, each with its weight, which is of this type."""
    if (file := whole.path) is None or file.is_dir():
        raise UserError(f"{kind} needs --data: a YAML file of its parts. See docs/problems.md.")
    model = pydantic.create_model("Part", __base__=_Part, weight=(weight, 1.0))
    return {n: (_built(whole, part, file), part.weight) for n, part in _read(file, model).items()}


def _built(whole: Problem, part: _Part, file: Path) -> Problem:
    config = whole.config.override(part.settings)
    for key in config.differences(whole.config):
        section = register.section[key.partition(".")[0]]
        if section not in register.problem[part.problem].sections and key not in _OF_A_PART:
            raise UserError(f"{file}: {key} is not a setting of {part.problem}. Use --set.")
    return register.problem[part.problem](config, part.data and locate(part.data, file.parent))


def _read(file: Path, model: Any) -> dict[str, Any]:
    text = ""
    for piece in read_text(file):
        if len(text := text + piece) > _MAX_CHARACTERS:
            raise UserError(f"{file} has over {_MAX_CHARACTERS:,} characters: it is no mixture.")
    try:
        return pydantic.TypeAdapter(dict[str, model]).validate_python(yaml.load(text, _Loader))
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UserError(f"{file} is not valid YAML: {cause}") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{file}: {'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}. Under "
            "each part's name give problem, and if needed data, weight and settings."
        ) from None
