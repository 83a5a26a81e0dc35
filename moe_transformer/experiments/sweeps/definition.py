"""A sweep's definition: registered, or a YAML file in wandb's format."""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml

from moe_transformer.core.config import Count, flatten
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.registry import NAME, register
from moe_transformer.data.readers.text import read_text
from moe_transformer.experiments.directions import higher_is_better
from moe_transformer.experiments.sweeps.parameter import Parameter

MAX_TRIALS = 10_000
MAX_CHARACTERS = 2**20
_FOR_WANDB = ("name", "description", "project", "entity", "program", "command")


class _Strict(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class Metric(_Strict, frozen=True):
    name: str = "eval/loss"
    goal: Literal["minimize", "maximize"] = "minimize"
    """`read_definition` makes it maximize by default where higher is known to be better."""
    target: float | None = None
    """No trial starts once one has reached it."""

    def cost(self, value: float) -> float:
        return value if self.goal == "minimize" else -value

    @property
    def has_goal(self) -> bool:
        return "goal" in self.model_fields_set or higher_is_better(self.name) is False


class Hyperband(_Strict, frozen=True):
    """An iteration is one logged value of the metric."""

    type: Literal["hyperband"]
    min_iter: Count | None = None
    max_iter: Count | None = None
    s: Annotated[int, pydantic.Field(ge=1, le=32)] | None = None
    eta: Annotated[float, pydantic.Field(gt=1, le=1000)] = 3
    strict: bool = False

    @pydantic.model_validator(mode="after")
    def _has_rungs(self) -> Self:
        if not (self.min_iter or (self.max_iter and self.s)):
            raise ValueError("give min_iter, or max_iter and s.")
        return self

    def rungs(self) -> set[int]:
        if self.min_iter:
            return {int(self.min_iter * self.eta**i) for i in range(32)}
        return {int((self.max_iter or 0) / self.eta ** (i + 1)) for i in range(self.s or 0)}


class Definition(_Strict, frozen=True):
    method: Literal["grid", "random", "bayes"]
    parameters: Annotated[dict[str, Parameter], pydantic.Field(min_length=1)]
    """By dotted key."""
    metric: Metric = Metric()
    early_terminate: Hyperband | None = None
    run_cap: Annotated[int, pydantic.Field(ge=1, le=MAX_TRIALS)] | None = None
    equal: Literal["flops", "seconds"] | None = None
    """What every candidate gets as much of, by its number of steps."""
    budget: pydantic.PositiveFloat | None = None
    """How much. By default what the first candidate takes."""
    tune_rate: bool = False
    """Whether each candidate's learning rate is tuned first."""
    ladder: Annotated[int, pydantic.Field(ge=2, le=12)] | None = None
    """At how many sizes each candidate runs. A budget is then that of the smallest."""
    name: str | None = None
    description: str | None = None
    project: str | None = None
    entity: str | None = None
    program: str | None = None
    command: list[Any] | None = None

    @pydantic.model_validator(mode="after")
    def _grid_can_be_listed(self) -> Self:
        for key, parameter in self.parameters.items():
            if self.method == "grid" and parameter.choices() is None:
                raise ValueError(
                    f"a grid needs values for {key}, and not a {parameter.kind} range."
                )
        if self.method == "grid" and not self.run_cap and self._points() > MAX_TRIALS:
            raise ValueError(
                f"the grid has {self._points():,} points, and the limit is {MAX_TRIALS:,} trials."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _is_fair(self) -> Self:
        if self.budget and not self.equal:
            raise ValueError("a budget needs equal: flops or seconds.")
        if self.equal and not self.budget and self.method != "grid":
            raise ValueError(f"a {self.method} search has no first candidate, so give a budget.")
        for key, is_set in (("train.steps", self.equal), ("train.learning_rate", self.tune_rate)):
            if is_set and key in self.varied(self.parameters):
                raise ValueError(f"{key} is found for each candidate, so it cannot also vary.")
        return self

    @pydantic.model_validator(mode="after")
    def _can_climb(self) -> Self:
        if "rung" in self.parameters:
            raise ValueError("rung is not a parameter. Give ladder, or scale.")
        if self.ladder and (self.method != "grid" or self.early_terminate or self.metric.target):
            raise ValueError("a ladder is a grid, with no early_terminate and no metric target.")
        if self.ladder and not self.equal:
            raise ValueError("a ladder needs equal: flops or seconds.")
        return self

    def size(self) -> int | None:
        """Its trials, if it says."""
        if self.method != "grid":
            return self.run_cap
        return min(self._points(), self.run_cap or MAX_TRIALS)

    def grid_point(self, number: int) -> dict[str, Any]:
        """The last parameter changes fastest, and the rung of a ladder slowest."""
        values = {}
        for key, parameter in reversed(self.parameters.items()):
            number, index = divmod(number, len(parameter.choices()))
            values[key] = parameter.choices()[index]
        return {key: values[key] for key in self.parameters} | (
            {"rung": number} if self.ladder else {}
        )

    def varied(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a trial's values that another trial could have otherwise."""
        choices = {key: parameter.choices() for key, parameter in self.parameters.items()}
        return {k: v for k, v in values.items() if choices.get(k) is None or choices[k][1:]}

    def contains(self, values: Mapping[str, Any]) -> bool:
        """Whether a trial of this sweep could have these values."""
        values = dict(values)
        if self.ladder and not (
            type(rung := values.pop("rung", None)) is int and 0 <= rung < self.ladder
        ):
            return False
        return values.keys() == self.parameters.keys() and all(
            parameter.allows(values[key]) for key, parameter in self.parameters.items()
        )

    def follows_metric(self) -> bool:
        """Whether the metric decides what is trained, and not only how the results are ranked."""
        ends_early = self.early_terminate is not None or self.metric.target is not None
        return self.method == "bayes" or self.tune_rate or ends_early

    def to_dict(self) -> dict[str, Any]:
        """In wandb's format."""
        return self.model_dump(mode="json", exclude_unset=True)

    def search_space(self) -> dict[str, Any]:
        """What a resumed sweep must share."""
        fields = self.model_dump(mode="json", exclude={"run_cap", "parameters", *_FOR_WANDB})
        if not self.follows_metric():
            del fields["metric"]["goal"]
        fields["ladder"] = bool(self.ladder)  # It may grow.
        order = list(self.varied(self.parameters))
        return fields | self.to_dict()["parameters"] | {"the order of the parameters": order}

    def _points(self) -> int:
        each = math.prod(len(parameter.choices()) for parameter in self.parameters.values())
        return each * (self.ladder or 1)


def read_definition(
    source: str | Path | Mapping[str, Any],
    pinned: Mapping[str, Any],
    run_cap: int | None = None,
    **fairness: Any,
) -> Definition:
    """Each of `pinned` becomes a parameter with that one value. `fairness` replaces keys."""
    where, fields = "the sweep", source
    if not isinstance(source, Mapping):
        is_name = NAME.fullmatch(where := str(source)) and not Path(source).is_file()
        fields = register.sweep[where]() if is_name else _read_yaml(Path(source))
    if not (isinstance(fields, Mapping) and isinstance(fields.get("parameters"), Mapping)):
        raise UserError(f"{where} is no sweep: it needs a method, and a mapping of parameters.")
    parameters: dict[str, Any] = {}
    for key, spec in _dotted(fields["parameters"], where):
        if parameters.setdefault(key, spec) is not spec:
            raise UserError(f"{where} has the parameter {key} twice.")
    parameters |= {key: {"value": value} for key, value in flatten(pinned, keep_empty=True).items()}
    cap = {k: v for k, v in (fairness | {"run_cap": run_cap}).items() if v is not None}
    if (cap.get("ladder") or fields.get("ladder")) and not fields.get("equal"):
        cap.setdefault("equal", "flops")
    metric = fields.get("metric")
    if isinstance(metric, Mapping) and higher_is_better(str(metric.get("name"))):
        fields = {**fields, "metric": {"goal": "maximize", **metric}}
    return parse_definition({**fields, "parameters": parameters, **cap}, where)


def parse_definition(fields: Mapping[str, Any], where: str) -> Definition:
    """Validates the fields. A message says that they came from `where`."""
    try:
        return Definition.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        keys = [str(key) for key in first["loc"]]
        reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
        if first["type"] == "extra_forbidden":
            owners: Any = {"parameters": Parameter, "metric": Metric, "early_terminate": Hyperband}
            valid = owners.get(keys[0], Definition).model_fields
            reason = f"there is no such key. {suggest(keys[-1], valid)}".rstrip(".")
        message = ": ".join([where, *keys, reason])
        raise UserError(message if message.endswith("?") else f"{message}.") from None


def _dotted(parameters: Mapping[str, Any], where: str, at: str = "") -> Iterator[tuple[str, Any]]:
    for key, spec in parameters.items():
        if not isinstance(spec, Mapping) or at.count(".") > 8:
            raise UserError(f"{where}: {at}{key} needs value, values, or min and max under it.")
        if set(spec) == {"parameters"} and isinstance(spec["parameters"], Mapping):
            yield from _dotted(spec["parameters"], where, f"{at}{key}.")
        else:
            yield f"{at}{key}", dict(spec)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would keep the last of two equal keys."""
        keys = sorted(k.value for k, _ in node.value if isinstance(k, yaml.ScalarNode))
        if twice := [a for a, b in itertools.pairwise(keys) if a == b]:
            raise yaml.MarkedYAMLError(None, None, f"{twice[0]} is given twice", node.start_mark)
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> Any:
    text = ""
    for piece in read_text(path):
        if len(text := text + piece) > MAX_CHARACTERS:
            raise UserError(f"{path} is over the limit of {MAX_CHARACTERS:,} characters.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
