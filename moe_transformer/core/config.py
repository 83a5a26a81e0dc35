"""How settings are held, overridden and serialised. Each component declares its own section."""

import dataclasses
import enum
import json
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic

from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import Registry, is_built_in, plug_ins_named, register

Count = Annotated[int, pydantic.Field(ge=1, lt=2**31)]
"""A whole number from 1 that fits the int32 of an array index."""
Rate = Annotated[float, pydantic.Field(ge=0, lt=1)]
"""A probability or decay rate: from 0, and below 1."""


class Affects(enum.Enum):
    """What a setting changes, as in `Annotated[int, Affects.METHOD]`.

    It decides whether a resume or a fork may change the setting, whether an export must express
    it, and whether runs that differ in it are the same experiment.
    """

    OUTPUTS = "what given weights compute"
    TOKENIZER = "the ids of a text"
    STATE = "a run's place in its data, or its optimizer's arrays"
    RECIPE = "how the weights are learned, throughout a run"
    NEXT_STEPS = "how the weights are learned from now on"
    METHOD = "how a result is computed, and not what it is"
    LOGS = "what is logged and saved"

    @property
    def may_change_on_resume(self) -> bool:
        return self in (Affects.NEXT_STEPS, Affects.METHOD, Affects.LOGS)


class Grows(enum.Enum):
    """How a setting follows `--scale`, as in `Annotated[int, Grows.WITH_WIDTH]`."""

    WITH_WIDTH = "a number of channels"
    AS_HEADS = "a number of heads, which share the width unless the section has a key_size"
    AS_GROUPS = "a number that divides the section's num_heads"
    WITH_STEPS = "a number of steps"


@dataclasses.dataclass(frozen=True)
class Needs:
    """As in `Annotated[float, Needs("loss", ("focal",))]`: another field of the same section that
    must be one of `choices` or a plug-in or, with no choices, be turned on."""

    field: str
    choices: tuple[str, ...] = ()
    unless: Callable[["Experiment"], Any] = lambda _: False
    """Whether something else reads the setting."""


class Section(pydantic.BaseModel):
    """A typed, frozen group of settings, named by `@register.section("name")`."""

    affects_by_default: ClassVar[Affects] = Affects.OUTPUTS
    """For a field whose annotation does not say."""
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _read_text(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        return _read(cls.model_fields[str(info.field_name)].annotation, value)


def name_in(registry: Registry) -> pydantic.AfterValidator:
    """Makes `Annotated[str, name_in(register.router)]` accept registered names only."""

    def check(name: str) -> str:
        registry[name]
        return name

    return pydantic.AfterValidator(check)


_S = TypeVar("_S", bound=Section)


class Experiment:
    """Every setting of a run, by section. What was never set has its default.

    Read a section as `config.moe`, or with its type as `config[MoEConfig]`.
    """

    __slots__ = ("_parent", "_sections")

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        """`settings` has dotted keys, nested mappings, or both."""
        values: dict[str, dict[str, Any]] = {}
        for key, value in flatten(settings or {}, keep_empty=True).items():
            section, field, entry = _split(key)
            fields = values.setdefault(section, {})
            if entry:
                fields[field] = {**_read(dict, fields.get(field, {})), entry: value}
            else:
                fields[field] = value
        self._sections = {name: _validate(name, fields) for name, fields in values.items()}
        # Dotted keys are changes to the defaults. Whole sections are a config that was written out.
        self._parent = Experiment() if any("." in key for key in settings or ()) else None

    def override(self, settings: Mapping[str, Any]) -> "Experiment":
        """A copy with `settings` changed and every other value kept."""
        # They go last, as the order of a mapping's entries can matter.
        new = flatten(settings, keep_empty=True)
        kept = {key: value for key, value in flatten(self.to_dict()).items() if key not in new}
        changed = Experiment(kept | new)
        changed._parent = self
        return changed

    def including(self, sections: Iterable[str]) -> "Experiment":
        """A copy whose `to_dict` spells out these sections too, even if they hold only defaults."""
        spelled = Experiment({name: getattr(self, name).model_dump() for name in sections})
        spelled = spelled.override(self.to_dict())
        spelled._parent = self
        return spelled

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Nested JSON values, from which `Experiment(...)` makes an equal config."""
        return {name: s.model_dump(mode="json") for name, s in sorted(self._sections.items())}

    def differences(self, other: "Experiment") -> dict[str, tuple[Any, Any]]:
        """For each dotted key whose values differ, this config's value and the other's."""
        names = self._sections.keys() | other._sections.keys()
        ours, theirs = (flatten(config.including(names).to_dict()) for config in (self, other))
        pairs = {key: (ours.get(key), theirs.get(key)) for key in sorted(ours | theirs)}
        for name, rule in self.rules if "rules" in names else ():  # The last pattern wins.
            both = rule, getattr(other.rules, name)
            orders = [[key for key in own if all(key in each for each in both)] for own in both]
            if orders[0] != orders[1]:
                pairs[f"rules.{name}"] = json.dumps(dict(both[0])), json.dumps(dict(both[1]))
        return {key: (a, b) for key, (a, b) in pairs.items() if a != b}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in register.section:
            raise AttributeError(f"{name} is not a config section.")
        return self._sections.get(name) or register.section[name]()

    def __getitem__(self, section: type[_S]) -> _S:
        # Where a plug-in has taken its name, a built-in section has its defaults.
        candidates = [s for s in self._sections.values() if type(s) is section]
        found = candidates[0] if candidates else getattr(self, section_name(section))
        return found if isinstance(found, section) else section()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Experiment) and not self.differences(other)

    def __hash__(self) -> int:
        return hash(frozenset(s for s in self._sections.values() if s != type(s)()))

    def __repr__(self) -> str:
        return f"Experiment({self.to_dict()})"


def hparams(name: str) -> Experiment:
    """The registered hparam set of this name."""
    config = (function := register.hparams[name])()
    if not isinstance(config, Experiment):
        raise UserError(
            f"the hparam set {name} returns {type(config).__name__}, not an Experiment."
        )
    return Experiment(config.to_dict()) if is_built_in(function) else config


def lineage(config: Experiment) -> list[Experiment]:
    """Returns `config` and each that it was made from, back to a built-in set or a run's."""
    configs = [config]
    while (parent := configs[-1]._parent) is not None:
        configs.append(parent)
    return configs


def section_name(section: type[Section]) -> str:
    in_use = register.section.built_ins | register.section.plug_ins
    entries = [*in_use.items(), *register.section.built_ins.items()]
    names = [name for name, entry in entries if entry is section]
    if not names:
        raise UserError(f'{section.__name__} needs the decorator @register.section("name").')
    return names[0]


def affects(key: str) -> Affects:
    """Returns what the setting with this dotted key changes."""
    name, field, _ = _split(key)
    section = register.section[name]
    marks = [mark for mark in section.model_fields[field].metadata if isinstance(mark, Affects)]
    return marks[0] if marks else section.affects_by_default


def affecting(kind: Affects, keys: Iterable[str]) -> list[str]:
    """Returns those of the dotted keys whose settings change this."""
    return [key for key in keys if affects(key) is kind]


def missing_switch(config: Experiment, key: str) -> str | None:
    """What the setting `Needs`, if `config` lacks that."""
    section, field, _ = _split(key)
    for needs in register.section[section].model_fields[field].metadata:
        if isinstance(needs, Needs) and not needs.unless(config):
            value, switch = (
                getattr(getattr(config, section), needs.field),
                f"{section}.{needs.field}",
            )
            if not needs.choices and not value:
                return switch
            if needs.choices and value not in needs.choices and not plug_ins_named({}, value):
                return f"{switch}={' or '.join(needs.choices)}"
    return None


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Splits `KEY=VALUE` strings. The values stay text until their setting's type reads them."""
    settings: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key.strip() and equals):
            raise UserError(f"{assignment!r} is not of the form KEY=VALUE.")
        settings.pop(key.strip(), None)
        settings[key.strip()] = value.strip()
    return settings


def flatten(
    nested: Mapping[str, Any], prefix: str = "", *, keep_empty: bool = False
) -> dict[str, Any]:
    """With dotted keys. `keep_empty` keeps a setting's empty mapping, which clears the setting."""
    flat = {}
    for key, value in nested.items():
        if isinstance(value, Mapping) and (value or not keep_empty or "." not in prefix + key):
            flat.update(flatten(value, f"{prefix}{key}.", keep_empty=keep_empty))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _split(key: str) -> tuple[str, str, str]:
    """The section, the field and, if the field is a mapping, the entry that a dotted key names."""
    section, field, entry = [*key.split(".", 2), "", ""][:3]
    fields = register.section[section].model_fields if section in register.section else {}
    if field in fields and (not entry or _is_mapping(fields[field].annotation)):
        return section, field, entry
    if fields:
        valid = [f"{section}.{name}" for name in fields]
    else:
        valid = [
            f"{s}.{name}" for s in register.section for name in register.section[s].model_fields
        ]
    hint = suggest(key, valid)
    if not fields:
        hint = hint if hint.endswith("?") else f"The sections are {', '.join(register.section)}."
        hint += " Your own need --user-dir."
    raise UserError(f"{key} is not a setting. {hint}")


def _is_mapping(annotation: Any) -> bool:
    return (typing.get_origin(annotation) or annotation) in (dict, Mapping)


def _read(annotation: Any, value: Any) -> Any:
    """Reads what people type and pydantic does not: `none`, `1e4` as an int, `64,32` as a tuple."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    is_text = isinstance(value, str)
    if origin is Annotated:
        return _read(arguments[0], value)
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (type(None),):
        is_none = value is None or (is_text and value.lower() in ("none", "null"))
        return None if is_none else _read(arguments[0], value)
    if origin is tuple:
        items = value.strip("()[] ").replace(",", " ").split() if is_text else value
        items = items if isinstance(items, list | tuple) else [items]
        return [_read(arguments[0], item) for item in items]
    if annotation in (int, float) and isinstance(value, bool):
        raise ValueError("should be a number.")
    try:
        if is_text and annotation is int and "e" in value.lower():
            return float(value)
        if is_text and _is_mapping(annotation):
            return json.loads(value)
    except ValueError:
        pass  # pydantic says what it expected.
    return value


def _validate(section: str, fields: dict[str, Any]) -> Section:
    try:
        return register.section[section](**fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
        if first["loc"]:  # A rule between two settings has none, and names them itself.
            key = ".".join(part for part in first["loc"] if isinstance(part, str))
            reason = f"{section}.{key}={str(first['input'])[:80]}: {reason}"
        raise UserError(reason if reason.endswith("?") else f"{reason}.") from None
