"""What a problem gives a model and asks of it. A body is built for a tuple of tasks."""

import dataclasses
import math
from typing import Any, ClassVar

import jax

__all__ = ["Image", "Label", "Task", "Text"]

PIXEL_START = 256
"""The token before an image's first intensity."""


@dataclasses.dataclass(frozen=True)
class Text:
    """A str, which the model sees as the ids of the run's tokenizer."""

    kind: ClassVar[str] = "text"


@dataclasses.dataclass(frozen=True)
class Label:
    """The name of a class, which the model sees as its place in `names`."""

    kind: ClassVar[str] = "label"
    names: tuple[str, ...] = ()
    """By default those that the examples have, sorted."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(self.names))


@dataclasses.dataclass(frozen=True)
class Image:
    """A uint8 array of height, width and channels."""

    kind: ClassVar[str] = "image"
    shape: tuple[int, ...] = ()
    """By default that of the first example."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Modality = Text | Label | Image
_MODALITIES: dict[str, Any] = {modality.kind: modality for modality in (Text, Label, Image)}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Task:
    """It can ride in a batch, where `jit` takes it for a constant."""

    inputs: Modality | None = None
    targets: Modality = dataclasses.field(default_factory=Text)
    name: str = "main"
    """In a mixture, that of its part."""

    @property
    def kinds(self) -> str:
        """As in "text to label"."""
        return f"{self.inputs.kind if self.inputs else 'nothing'} to {self.targets.kind}"

    def to_dict(self) -> dict[str, Any]:
        sides = {"inputs": self.inputs, "targets": self.targets}
        stored = {k: m and {"kind": m.kind, **dataclasses.asdict(m)} for k, m in sides.items()}
        return {"name": self.name, **stored}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Task":
        def modality(fields: dict[str, Any]) -> Any:
            values = {k: tuple(v) for k, v in fields.items() if k != "kind"}
            return _MODALITIES[fields["kind"]](**values)

        inputs = stored["inputs"] and modality(stored["inputs"])
        return cls(inputs, modality(stored["targets"]), stored["name"])
