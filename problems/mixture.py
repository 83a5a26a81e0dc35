"""Several problems at once, listed in a YAML file."""

import os
from pathlib import Path
from typing import Any

import pydantic
import yaml

from moe_transformer import UserError, register
from moe_transformer.data import MixtureProblem, Problem, read_text

_MAX_CHARACTERS = 2**20
_OF_A_PART = [
    f"data.{name}" for name in ("text_key", "train_files", "validation_files", "test_files")
]


class _Part(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    problem: str
    data: Path | None = None
    weight: pydantic.PositiveFloat = 1.0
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


@register.problem
class Mixture(MixtureProblem):
    """The problems that the YAML file --data names, each with its data, weight and settings."""

    def parts(self) -> dict[str, tuple[Problem, float]]:
        if self.path is None or self.path.is_dir():
            raise UserError("mixture needs --data: a YAML file of its parts. See docs/problems.md.")
        return {name: self._built(part, self.path) for name, part in _read(self.path).items()}

    def _built(self, part: _Part, file: Path) -> tuple[Problem, float]:
        config = self.config.override(part.settings)
        for key in config.differences(self.config):
            section = register.section[key.partition(".")[0]]
            if section not in register.problem[part.problem].sections and key not in _OF_A_PART:
                raise UserError(f"{file}: {key} is not a setting of {part.problem}. Use --set.")
        data = part.data and file.parent / os.path.expanduser(part.data)  # noqa: PTH111 (it never raises)
        return register.problem[part.problem](config, data), part.weight


def _read(file: Path) -> dict[str, _Part]:
    text = ""
    for piece in read_text(file):
        if len(text := text + piece) > _MAX_CHARACTERS:
            raise UserError(f"{file} has over {_MAX_CHARACTERS:,} characters: it is no mixture.")
    try:
        return pydantic.TypeAdapter(dict[str, _Part]).validate_python(yaml.load(text, _Loader))
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UserError(f"{file} is not valid YAML: {cause}") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{file}: {'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}. Under "
            "each part's name give problem, and if needed data, weight and settings."
        ) from None
