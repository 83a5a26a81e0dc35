"""Reads the YAML file that lists the parts of a mixture or a blend."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from moe_transformer import UserError, register
from moe_transformer.data import Problem, locate, read_text

_MAX_CHARACTERS = 2**20
_FORM = "Under each part's name give problem, and if needed data, weight and settings."
_COLON = re.compile(r"\s*:")
_NULLS = "", "~", "null"
_OF_A_PART = [
    f"data.{name}" for name in ("text_key", "train_files", "validation_files", "test_files")
]


class _Part(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    problem: str
    data: str | None = None
    settings: dict[str, Any] = {}

    @pydantic.field_validator("data", "settings", mode="wrap")
    @classmethod
    def _null_is_unset(cls, value: Any, validate: Any, info: pydantic.ValidationInfo) -> Any:
        if value in _NULLS:
            return cls.model_fields[str(info.field_name)].get_default()
        return validate(value)


class _Mistake(Exception):
    """What is wrong at a node of the file."""

    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, as `--set` does, so that the language `no` is not false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping, names = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value == "<<":
                raise _Mistake(key, "the merge key << is not supported.")
            if key.value in names:
                raise _Mistake(key, f"{key.value} is given twice.")
            if not _has_colon(key):
                raise _Mistake(
                    key,
                    f'"{key.value}" has no value. Within braces a comma ends a value, and a colon '
                    "needs a space after it: write 0.9, 8000 and weight: 2, and quote a text that "
                    "has a comma.",
                )
            names.add(key.value)
        return mapping


def _has_colon(key: yaml.Node) -> bool:
    """Within braces YAML takes a word alone for a name, as the 9 in {weight: 0,9}."""
    end: Any = key.end_mark
    return bool(_COLON.match(end.buffer, end.pointer))


def read_parts(whole: Problem, kind: str, weight: Any) -> dict[str, tuple[Problem, Any]]:
    """Returns the parts that the YAML file of `whole` names, each with a weight of this type."""
    if (file := whole.path) is None or file.is_dir():
        raise UserError(f"{kind} needs --data: a YAML file of its parts. See docs/problems.md.")
    model = pydantic.create_model("Part", __base__=_Part, weight=(weight, 1.0))
    try:
        loader = _Loader(_text(file))
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
            raise UserError(f"{file} names no parts. {_FORM}")
        fields = loader.construct_document(root)
        return {
            key.value: _built(whole, _validated(model, key.value, fields[key.value], node), node)
            for key, node in root.value
        }
    except _Mistake as error:
        raise UserError(f"{file}, {error}") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UserError(f"{file} is not valid YAML: {cause}") from None


def _text(file: Path) -> str:
    text = ""
    for piece in read_text(file):
        if len(text := text + piece) > _MAX_CHARACTERS:
            raise UserError(f"{file} has over {_MAX_CHARACTERS:,} characters: it is no mixture.")
    return text


def _validated(model: type[_Part], name: str, fields: Any, node: yaml.Node) -> _Part:
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = [str(key) for key in first["loc"] if key != "[key]"]
        setting, reason = ".".join([name, *place]), first["msg"].removeprefix("Value error, ")
        is_value = isinstance(first["input"], str) and first["type"] != "extra_forbidden"
        shown = f', and is "{first["input"]}"' if is_value else ""
        raise _Mistake(_node_at(node, place), f"{setting}: {reason}{shown}. {_FORM}") from None


def _node_at(node: yaml.Node, keys: Sequence[str]) -> yaml.Node:
    """Returns the node that these keys lead to, or the last one on the way."""
    for wanted in keys:
        entries = node.value if isinstance(node, yaml.MappingNode) else ()
        node = next((value for key, value in entries if key.value == wanted), node)
    return node


def _built(whole: Problem, part: Any, node: yaml.Node) -> tuple[Problem, Any]:
    assert whole.path
    try:
        config, kind = whole.config.override(part.settings), register.problem[part.problem]
        for key in config.differences(whole.config):
            section = register.section[key.partition(".")[0]]
            if section not in kind.sections and key not in _OF_A_PART:
                raise UserError(f"{key} is not a setting of {part.problem}. Use --set.")
        return kind(config, part.data and locate(part.data, whole.path.parent)), part.weight
    except UserError as error:
        raise _Mistake(node, str(error)) from None
