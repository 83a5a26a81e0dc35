"""Where each of a Hugging Face model's tensors lies in our arrays."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.interop.families.usual import USUAL_TENSORS
from moe_transformer.interop.family import Family, Tensor
from moe_transformer.layers.attention import Attention
from moe_transformer.models.by_layer import placeholders

EMBEDDING, UNEMBEDDING = "model.embed_tokens.weight", "lm_head.weight"
TRAINED_K, STEP_COUNTS = "/router/trained_k", "/router/step_counts"


@dataclasses.dataclass(frozen=True)
class Place:
    """One tensor of a checkpoint."""

    form: Tensor
    name: str
    parts: Mapping[str, np.ndarray]
    """By path, something of the shape of each array that it holds."""
    index: Any = ...
    """What it holds of those: one expert, or the real rows of a table."""
    groups: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        parts = [part[self.index] for part in self.parts.values()]
        *rest, _ = parts[0].shape
        shape = [*rest, sum(part.shape[-1] for part in parts)]
        if self.form.transposed:
            shape[-2:] = shape[-2:][::-1]
        for axis in self._unit_axes:
            shape.insert(axis, 1)
        return tuple(shape)

    def views(self, tensor: np.ndarray, path: str, array: np.ndarray) -> tuple[Any, Any]:
        """The numbers that the two share, in one shape, to copy either way."""
        tensor = tensor.squeeze(self._unit_axes)
        tensor = tensor.mT if self.form.transposed and tensor.ndim > 1 else tensor
        edges = np.cumsum([part.shape[-1] // self.groups for part in self.parts.values()])
        pieces = np.split(self._grouped(tensor), edges[:-1], -1)
        pair = pieces[list(self.parts).index(path)], self._grouped(array[self.index])
        # NumPy copies its own types several times faster.
        is_bits = tensor.dtype == array.dtype and array.itemsize == 2
        return (pair[0].view(np.uint16), pair[1].view(np.uint16)) if is_bits else pair

    @property
    def _unit_axes(self) -> tuple[int, ...]:
        return (1,) if self.form.depthwise else self.form.unit_axes

    def _grouped(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:-1], self.groups, array.shape[-1] // self.groups)


def places(
    family: Family, model: Any, vocab_size: int, prefers: Callable[[Place], bool]
) -> list[Place]:
    """Where a family has several layouts, the first that is preferred, or else the first.

    A part that `model` lacks is a shared expert of no width, which some families still store.
    """
    left = {
        p: a for p, a in placeholders(model).items() if not p.endswith((TRAINED_K, STEP_COUNTS))
    }

    def single(name: str, path: str, index: Any = ...) -> Iterator[Place]:
        if path in left:
            form = Tensor(name.rsplit(".", 2)[-2], path, transposed=False)
            yield Place(form, name, {path: left.pop(path)}, index)

    found = [*single(EMBEDDING, "symbols/embedding", slice(vocab_size))]
    for index, (name,) in enumerate(model.decoder.blocks):
        number, within = divmod(index, 2 + len(family.last_layers))
        block, ours = f"model.layers.{number}.", f"decoder/{name}"
        for side, norm in family.norms[within].items() if within < 2 else ():
            found += single(f"{block}{norm}.weight", f"{ours}_{side}/norm/scale")
        layer = getattr(model.decoder, name)
        kind = "attention" if isinstance(layer, Attention) else name.rpartition("_")[0]
        spare = _no_shared_expert(ours, model.config.hidden_size) if kind == "moe" else {}
        options = [
            _each(form, block, {p: (spare | left)[p] for p in paths}, layer)
            for form in (*family.tensors, *USUAL_TENSORS)
            for paths in [[f"{ours}/{path}" for path in form.arrays.split()[1:]]]
            if form.arrays.startswith(f"{kind}:") and all(p in left or p in spare for p in paths)
        ]
        taken = set[str]()
        for own in sorted(options, key=lambda own: not prefers(own[0])):
            if taken.isdisjoint(own[0].parts):
                taken.update(own[0].parts)
                found += own
        left = {path: array for path, array in left.items() if path not in taken}
    found += single("model.norm.weight", "decoder_out/norm/scale")
    found += single(UNEMBEDDING, "symbols/unembedding", slice(vocab_size))
    if left:
        raise UserError(f"a {family.model_type} model has no place for {min(left)}.")
    return found


def _each(form: Tensor, block: str, parts: dict[str, np.ndarray], layer: Any) -> Sequence[Place]:
    groups = form.groups(layer)
    if "{expert}" not in form.name:
        return [Place(form, block + form.name, parts, groups=groups)]
    experts = range(len(next(iter(parts.values()))))
    return [Place(form, block + form.name.format(expert=e), parts, e, groups) for e in experts]


def _no_shared_expert(layer: str, width: int) -> dict[str, np.ndarray]:
    shapes = {"shared/w_gate": (width, 0), "shared/w_in": (width, 0), "shared/w_out": (0, width)}
    return {
        f"{layer}/{p}": np.empty(s) for p, s in (shapes | {"w_shared_gate": (width, 1)}).items()
    }
