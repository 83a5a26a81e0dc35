"""Runs any layer string. It knows no layer by name."""

import collections
import functools
import operator
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment, Section, section_name
from moe_transformer.core.context import Context, fold_name, name_number
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.parameters import STACKED, arrays, path_of, variables
from moe_transformer.core.registry import register
from moe_transformer.core.sharding import constrain
from moe_transformer.kernels.native.primitive import is_matmul
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.layers.norms import NormConfig, Process
from moe_transformer.models import layer_string
from moe_transformer.models.layer_string import Blocks, LayerSpec
from moe_transformer.models.repeats import Modules, Repeats, find_repeats
from moe_transformer.models.settings import ModelConfig
from moe_transformer.routing import Router, token_mean

_M = TypeVar("_M", bound=nnx.Module)
Names = tuple[str, ...]
"""Of the layers in a block."""
Run = list[list[Names]]
SIZE = "output_rms"
"""The statistic that `context.probe` asks for."""
_OURS = "moe_transformer."
_DOTS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
_SAVED = {"dots": jax.checkpoint_policies.save_from_both_policies(_DOTS, is_matmul), "full": None}


class Stack(Layer):
    """The layers of a string, each named for its kind and its count among them: `moe_0`, `moe_1`.

    A block's norms are named for its first layer: `moe_0_pre` and `moe_0_post`. A stack that will
    only see non-causal contexts is built with `causal=False`, and then accepts any layer.
    """

    def __init__(
        self,
        config: Experiment,
        width: int,
        rngs: nnx.Rngs,
        layers: str | Blocks,
        *,
        causal: bool = True,
    ):
        model, key = config[ModelConfig], rngs.params()
        seen: collections.Counter[str] = collections.Counter()
        blocks, parsed = [], layer_string.parse(layers) if isinstance(layers, str) else layers
        for specs in parsed:
            names = []
            for spec in specs:
                names.append(name := f"{spec.name}_{seen[spec.name]}")
                seen[spec.name] += 1
                setattr(self, name, _build(spec, config, width, nnx.Rngs(fold_name(key, name))))
            wrapped = {getattr(self, name).residual for name in names}
            if len(wrapped) > 1:
                raise UserError(
                    f"{'+'.join(spec.name for spec in specs)} adds a layer that takes a residual "
                    "connection to one that does not. Put a comma between them."
                )
            residual = wrapped.pop()
            for side, steps in (("pre", model.preprocess), ("post", model.postprocess)):
                steps = steps if residual else ""
                process = Process(
                    steps, config[NormConfig], model.dropout, width, rngs, model.residual_multiplier
                )
                setattr(self, f"{names[0]}_{side}", process)
            blocks.append(tuple(names))
        self.blocks, self.remat = tuple(blocks), model.remat
        self._specs, self._least_repeats = parsed, model.scan_repeats
        self.runs = tuple(find_repeats(parsed, model.scan_repeats))
        if causal and not model.allow_noncausal:
            _require_causal(self)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        block: Any = run_block
        if context.train and self.remat != "none":  # Activation checkpointing
            block = nnx.remat(run_block, policy=_SAVED[self.remat])
        return self._run(block, x_BxLxD, context, state)

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        def init(blocks: Sequence[Names], modules: Modules) -> State:
            return {n: modules[n].init_state(context, max_length, dtype) for n in chain(*blocks)}

        state: dict[str, State] = {}
        for run in self._runs(has_state=True):
            own = functools.partial(init, run[0])
            state |= self._loop(run).init_state(own) if run[1:] else own(vars(self))
        return state

    def repeats(self) -> list[Run]:
        """For each run, each repeat and each block: the layers' names."""
        return [[[self.blocks[i] for i in indices] for indices in run] for run in self.runs]

    def parts(self, names: Sequence[str]) -> tuple[nnx.Module, ...]:
        return tuple(getattr(self, name) for name in _part_names(names))

    def _run(
        self, block: Callable[..., Any], carry: Any, context: Context, state: State
    ) -> tuple[Any, State, Stats]:
        """Passes `carry` through each block, by a function that is called like `run_block`."""

        def once(blocks: Sequence[Names], modules: Modules, numbers: Any, x: Any, old: Any) -> Any:
            new: dict[str, State] = {}
            stats: dict[str, Stats] = {}
            for names in blocks:
                parts, keys = ([by[n] for n in _part_names(names)] for by in (modules, numbers))
                x, own, more = block(parts, keys, x, context, old and [old[n] for n in names])
                new |= zip(names, own, strict=True)
                stats |= zip(names, more, strict=True)
            return x, new, stats

        new_state: dict[str, State] = {}
        found: dict[str, Stats] = {}
        for run in self._runs(has_state=state is not None):
            body, old = (
                functools.partial(once, run[0]),
                state and {n: state[n] for n in chain(*run[0])},
            )
            if run[1:]:
                loop = self._loop(run)
                carry, new, stats = loop(body, carry, old, train=context.train)
                if context.train and _holder(run) not in vars(self):
                    self._copy_buffers(loop)
            else:
                numbers = {name: name_number(name) for name in _part_names(run[0][0])}
                carry, new, stats = body(vars(self), numbers, carry, old)
            new_state |= new or {}
            found |= stats
        names = chain(*self.blocks)
        merged = functools.reduce(lambda ours, name: ours.merge(name, found[name]), names, Stats())
        return carry, None if state is None else new_state, merged

    def _runs(self, has_state: bool) -> Iterator[Run]:
        """Decoding unrolls repeats that are not stacked, rather than copy them for each token."""
        for run in self.repeats():
            if has_state and _holder(run) not in vars(self):
                yield from ([[names]] for names in chain(*run))
            else:
                yield run

    def _loop(self, run: Run) -> Repeats:
        """The one that holds this run's weights or, before `stack_repeats`, one with a copy."""
        return vars(self).get(_holder(run)) or Repeats([self._modules(blocks) for blocks in run])

    def _modules(self, blocks: Sequence[Names]) -> Modules:
        return {name: getattr(self, name) for names in blocks for name in _part_names(names)}

    def _copy_buffers(self, loop: Repeats) -> None:
        for name, module in loop.unstack():
            for path, variable in variables(getattr(self, name), nnx.Not(nnx.Param)).items():
                variable.set_value(arrays(module)[path])


def stack_repeats(model: _M, frozen: Container[str] = ()) -> _M:
    """A copy in which a `Repeats` holds the weights of each run of repeated blocks.

    Blocks count as equal only if their arrays have the same dtypes, and the same are `frozen`.
    A stack inside a plug-in stays as it is, as the plug-in may reach for its layers by name.
    """
    model = nnx.clone(model)
    nodes = dict(nnx.iter_graph(model))
    stacks = [
        (keys, stack)
        for keys, stack in nodes.items()
        if isinstance(stack, Stack)
        and all(type(nodes[keys[:n]]).__module__.startswith(_OURS) for n in range(1, len(keys)))
    ]
    # The outer ones come first. They copy their repeats, so a stack inside one stays as it is.
    for keys, stack in sorted(stacks, key=lambda item: len(item[0])):
        kinds = []
        for specs, names in zip(stack._specs, stack.blocks, strict=True):
            own = [
                (n, *item) for n in _part_names(names) for item in arrays(getattr(stack, n)).items()
            ]
            kinds.append((specs, [(a.dtype, path_of((*keys, *p)) in frozen) for *p, a in own]))
        stack.runs = tuple(find_repeats(kinds, stack._least_repeats))
        for run in (run for run in stack.repeats() if run[1:]):
            setattr(stack, _holder(run), loop := stack._loop(run))
            for name in chain(*loop.names):
                delattr(stack, name)
    return model


def unstack_repeats(model: _M) -> _M:
    """A copy with a module for each layer, as before `stack_repeats`, or else `model` itself."""
    if not any(isinstance(part, Repeats) for _, part in nnx.iter_graph(model)):
        return model
    model = nnx.clone(model)
    for stack in [stack for _, stack in nnx.iter_graph(model) if isinstance(stack, Stack)]:
        for holder in [name for name in vars(stack) if name.startswith(STACKED)]:
            for name, module in getattr(stack, holder).unstack():
                setattr(stack, name, module)
            delattr(stack, holder)
    return model


def _holder(run: Run) -> str:
    return STACKED + run[0][0][0]


def _part_names(names: Sequence[str]) -> tuple[str, ...]:
    return f"{names[0]}_pre", f"{names[0]}_post", *names


def layer_paths(module: nnx.Module, prefix: str = "") -> Iterator[str]:
    """Those of the layers of each stack in `module`, in the order in which they finish."""
    # Flax sorts attributes by name, which puts a decoder before the encoder that feeds it.
    for name, stack in sorted(vars(module).items(), key=lambda item: item[0] != "encoder"):
        for layer in chain(*stack.blocks) if isinstance(stack, Stack) else ():
            yield from layer_paths(getattr(stack, layer), f"{prefix}{name}/{layer}/")
            yield f"{prefix}{name}/{layer}"


def in_model_order(model: nnx.Module, paths: Iterable[str]) -> list[str]:
    """Sorts paths by the layers that they are in, and then with `moe_2` before `moe_16`."""
    places = {path: place for place, path in enumerate(layer_paths(model))}

    def key(path: str) -> tuple[int, list[int | str]]:
        layer = path
        while layer and layer not in places:
            layer = layer.rpartition("/")[0]
        pieces = [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", path)]
        return places.get(layer, len(places)), pieces

    return sorted(paths, key=key)


def run_block(
    parts: Sequence[Any], names: Sequence[Any], x_BxLxD: Array, context: Context, states: Any
) -> tuple[Array, list[State], list[Stats]]:
    """Layers that read the same input, between their norms. Each part's name is a number."""
    keys = [None if context.key is None else jax.random.fold_in(context.key, n) for n in names]
    (pre, post, *layers), (before, after, *own) = parts, (context.replace(key=k) for k in keys)
    x_BxLxD = constrain(x_BxLxD, "batch", "length", None)
    if context.gradient_limit:
        x_BxLxD = _clip_gradient(context.gradient_limit, x_BxLxD)
    h_BxLxD = pre(x_BxLxD, x_BxLxD, before)
    calls = zip(layers, own, states or [None] * len(layers), strict=True)
    outputs, states, stats = zip(*(f(h_BxLxD, *rest) for f, *rest in calls), strict=True)
    y_BxLxD = functools.reduce(operator.add, (y.astype(x_BxLxD.dtype) for y in outputs))
    y_BxLxD = post(y_BxLxD, x_BxLxD, after)
    if context.probe:
        squares = (token_mean((y.astype(float) ** 2).mean(-1), context) for y in outputs)
        stats = tuple(s | Stats(means={SIZE: n**0.5}) for s, n in zip(stats, squares, strict=True))
    return y_BxLxD, list(states), list(stats)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _clip_gradient(limit: float, x_BxLxD: Array) -> Array:
    """The identity, but each token's gradient is shortened to at most `limit`."""
    return x_BxLxD


def _shortened(limit: float, _: None, d_BxLxD: Array) -> tuple[Array]:
    lengths_BxLx1 = jax.numpy.linalg.norm(d_BxLxD.astype(float), axis=-1, keepdims=True)
    return ((d_BxLxD * (limit / lengths_BxLx1.clip(limit))).astype(d_BxLxD.dtype),)


_clip_gradient.defvjp(lambda _, x: (x, None), _shortened)


def stack_sections(config: Experiment, blocks: Blocks) -> Iterator[type[Section]]:
    """Every section that a stack of these blocks reads."""
    yield NormConfig
    for kind, own in layer_kinds(config, blocks):
        yield from kind.sections_used(own)


def layer_kinds(config: Experiment, blocks: Blocks) -> Iterator[tuple[type[Layer], Experiment]]:
    """Each distinct layer's class and config, those inside others too."""
    for spec in {spec: None for specs in blocks for spec in specs}:
        yield register.layer[spec.name], _own_config(spec, config)
        yield from layer_kinds(config, spec.inner)


def declared_breaks(module: nnx.Module) -> Iterator[tuple[str, str, str]]:
    """The class's name, the promise and the reason, for the `breaks` of every part of `module`."""
    for _, part in nnx.iter_graph(module):
        if isinstance(part, Layer | Router):
            owner = type(part).__name__
            if not isinstance(part.breaks, Mapping):
                raise UserError(f'{owner}.breaks must be a mapping, as in {{"causal": "why"}}.')
            for promise, reason in part.breaks.items():
                yield owner, promise, str(reason)


def _require_causal(stack: Stack) -> None:
    for owner, promise, reason in declared_breaks(stack):
        if promise == "causal":
            raise UserError(
                f"{owner} lets later tokens change earlier outputs ({reason.rstrip('.')}), and "
                "this stack is causal. Set model.allow_noncausal=true to use it anyway."
            )


def _build(spec: LayerSpec, config: Experiment, width: int, rngs: nnx.Rngs) -> Layer:
    kind = register.layer[spec.name]
    if kind.wraps and not spec.inner:
        raise UserError(f"{spec.name} wraps other layers: write {spec.name}(global,ffn), say.")
    if spec.inner and not kind.wraps:
        raise UserError(f"{spec.name} wraps no layers. Is a comma missing before its bracket?")
    layer = kind.build(_own_config(spec, config), width, rngs)
    inner = layer_kinds(config, spec.inner) if not kind.keeps_grid else ()
    if any(kind.image_order(own, 1, 1) is not None for kind, own in inner):
        raise UserError(f"{spec.name} skips tokens, so it cannot wrap a layer that reads a grid.")
    if spec.inner:
        layer.inner = Stack(config, width, rngs, spec.inner, causal=False)  # The outer one asks.
    return layer


def _own_config(spec: LayerSpec, config: Experiment) -> Experiment:
    """`config` with the settings in the layer's brackets. A bare key means its first section's."""
    kind = register.layer[spec.name]
    pending = dict(spec.settings)
    # One setting can bring in the section of the next, as in moe[router=top_k,normalize=false].
    while pending:
        full_keys = {}
        for section in reversed(kind.sections_used(config)):
            name = section_name(section)
            for field in section.model_fields:
                full_keys[field] = full_keys[f"{name}.{field}"] = f"{name}.{field}"
        found = {
            full + key.removeprefix(short): pending.pop(key)
            for short, full in full_keys.items()
            for key in list(pending)
            if f"{key}.".startswith(f"{short}.")
        }
        if not found:
            key = next(iter(pending))
            bare = [short for short in full_keys if "." not in short]
            raise UserError(f"the layer {spec.name} has no setting {key}. {suggest(key, bare)}")
        config = config.override(found)
    return config
