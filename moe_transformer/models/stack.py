"""Runs any layer string. It knows no layer by name."""

import collections
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context, fold_name, name_number
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import STACKED, rngs_from
from moe_transformer.core.registry import register
from moe_transformer.core.sharding import constrain
from moe_transformer.kernels.native.primitive import is_matmul
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.layers.norms import NormConfig, Process
from moe_transformer.models import layer_string
from moe_transformer.models.layer_kinds import layer_config, layer_kinds, require_causal
from moe_transformer.models.layer_string import Blocks, LayerSpec
from moe_transformer.models.repeats import Block, Repeats, form_of, part_names
from moe_transformer.models.residual import Place, Residual, Stream
from moe_transformer.models.settings import ModelConfig
from moe_transformer.models.views import refuse_change, view
from moe_transformer.routing import token_mean

OUTPUT_RMS = "output_rms"
"""The statistic that `context.probe` asks for."""
_DOTS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
_SAVED = {"dots": jax.checkpoint_policies.save_from_both_policies(_DOTS, is_matmul), "full": None}


class Stack(Layer):
    """The layers of a string, each named for its kind and its count among them: `moe_0`, `moe_1`.

    A block's norms are named for its first layer: `moe_0_pre` and `moe_0_post`. A stack that will
    only see non-causal contexts is built with `causal=False`, and then accepts any layer.

    In a model, repeated blocks share one set of modules, whose arrays are stacked. The attribute
    of such a layer is a view, which reads and writes its slice of those arrays.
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
        self.width, self.remat = width, model.remat
        self.specs = layer_string.parse(layers) if isinstance(layers, str) else layers
        self.blocks = _name_layers(self.specs)
        rule: type[Residual] = register.residual[model.residual]

        def rngs_of(name: str) -> nnx.Rngs:
            return rngs_from(fold_name(key, name))

        def process(steps: str) -> Process:
            norm = config[NormConfig]
            return Process(steps, norm, model.dropout, width, rngs, model.residual_multiplier)

        for number, (specs, names) in enumerate(zip(self.specs, self.blocks, strict=True)):
            for spec, name in zip(specs, names, strict=True):
                setattr(self, name, _build(spec, config, width, rngs_of(name)))
            built = [getattr(self, name) for name in names]
            is_residual, before = _is_residual(specs, built), model.preprocess
            if all(layer.normalizes_input for layer in built):
                before = before.replace("n", "")
            place = Place(number, len(self.blocks), is_residual and "a" in model.postprocess)
            residual, pre, post, *_ = part_names(names)
            setattr(self, residual, rule(config, width, rngs_of(residual), place))
            setattr(self, pre, process(before if is_residual else ""))
            setattr(self, post, process(model.postprocess if is_residual else ""))
        last = Place(len(self.blocks), len(self.blocks), writes=False)
        self.stream = rule(config, width, rngs_of("stream"), last)
        if causal and not model.allow_noncausal:
            require_causal(self)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        block: Any = run_block
        if state is None and self.remat != "none":  # Activation checkpointing
            block = nnx.remat(run_block, policy=_SAVED[self.remat])
        stream, state, stats = self._run(block, self.stream.start(x_BxLxD), context, state)
        context = context.scope("stream")
        return self.stream.read(self.stream.prepare(stream, context), context), state, stats

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        def init(blocks: Sequence[Block], modules: Mapping[str, Any]) -> State:
            names = (name for block in blocks for name in block)
            return {name: modules[name].init_state(context, max_length, dtype) for name in names}

        state: dict[str, State] = {}
        for owner, blocks in self._groups():
            if isinstance(owner, Repeats):
                state |= owner.init_state(functools.partial(init, blocks))
            else:
                state |= init(blocks, vars(self))
        return state

    def __getattr__(self, name: str) -> Any:
        if repeats := self._repeats_with(name):
            return view(*repeats.locate(name))
        raise AttributeError(f"the stack has no {name}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._repeats_with(name):
            refuse_change(name)
        super().__setattr__(name, value)

    def _repeats_with(self, name: str) -> Repeats | None:
        held = (module for module in vars(self).values() if isinstance(module, Repeats))
        return next((repeats for repeats in held if name in repeats), None)

    def _groups(self) -> Iterator[tuple[nnx.Module, Sequence[Block]]]:
        """In order, each block with this stack, or a first repeat's blocks with their `Repeats`."""
        for block in self.blocks:
            if block[0] in vars(self):
                yield self, [block]
            elif repeats := vars(self).get(STACKED + block[0]):
                yield repeats, repeats.blocks

    def _run(
        self, run_block: Callable[..., Any], stream: Stream, context: Context, state: State
    ) -> tuple[Stream, State, Stats]:
        """Passes the stream through each block. `reversible` gives a `run_block` of its own."""

        def run(
            blocks: Any, modules: Any, numbers: Any, stream: Stream, context: Context, state: State
        ) -> Any:
            new_state, stats = dict[str, State](), dict[str, Stats]()
            for block in blocks:
                parts = [modules[name] for name in part_names(block)]
                part_numbers = [numbers[name] for name in part_names(block)]
                states = None if state is None else [state[name] for name in block]
                stream, states, block_stats = run_block(
                    parts, part_numbers, stream, context, states
                )
                new_state.update(zip(block, states, strict=True))
                stats.update(zip(block, block_stats, strict=True))
            return stream, new_state, stats

        new_state, stats_by_layer = dict[str, State](), dict[str, Stats]()
        for owner, blocks in self._groups():
            if isinstance(owner, Repeats):
                body = functools.partial(run, blocks)
                stream, states, stats = owner(body, stream, context, state)
            else:
                numbers = {name: name_number(name) for name in part_names(blocks[0])}
                stream, states, stats = run(blocks, vars(self), numbers, stream, context, state)
            new_state |= states or {}
            stats_by_layer |= stats
        merged = Stats()
        for name in (name for block in self.blocks for name in block):
            merged = merged.merge(name, stats_by_layer[name])
        return stream, None if state is None else new_state, merged


def run_block(
    parts: Sequence[Any], numbers: Sequence[Any], stream: Stream, context: Context, states: Any
) -> tuple[Stream, list[State], list[Stats]]:
    """Runs the layers that read the same input, between their norms.

    `parts` are the modules of `part_names`, and `numbers` seed their random keys.
    """
    keys = [None if context.key is None else jax.random.fold_in(context.key, n) for n in numbers]
    residual, pre, post, *layers = parts
    residual_context, pre_context, post_context, *contexts = (context.replace(key=k) for k in keys)
    stream = jax.tree.map(functools.partial(_between_blocks, context.gradient_limit), stream)
    prepared = residual.prepare(stream, residual_context)
    x_BxLxD = residual.read(prepared, residual_context)
    h_BxLxD = pre(x_BxLxD, pre_context)
    outputs, new_states, all_stats = [], [], []
    for layer, layer_context, state in zip(
        layers, contexts, states or [None] * len(layers), strict=True
    ):
        y_BxLxD, state, stats = layer(h_BxLxD, layer_context, state)
        if context.probe:
            mean_square = token_mean((y_BxLxD.astype(float) ** 2).mean(-1), context)
            stats |= Stats(means={OUTPUT_RMS: mean_square**0.5})
        outputs.append(y_BxLxD.astype(x_BxLxD.dtype))
        new_states.append(state)
        all_stats.append(stats)

    def write(y_BxLxD: Array) -> Stream:
        written = residual.write(prepared, y_BxLxD, residual_context)
        if form_of(written) != form_of(stream):
            raise UserError(
                f"{type(residual).__name__}.write must keep the stream's shapes and dtypes. It "
                f"turns {form_of(stream)} into {form_of(written)}."
            )
        return written

    result = post(functools.reduce(operator.add, outputs), post_context, write)
    return result if "a" in post.steps else residual.start(result), new_states, all_stats


def _between_blocks(gradient_limit: float, array: Array) -> Array:
    """Lays out an array of the stream, and clips its gradient."""
    if jnp.ndim(array) < 3:
        return array
    array = constrain(array, "batch", "length", *[None] * (array.ndim - 2))
    return _clip_gradient(gradient_limit, array) if gradient_limit else array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _clip_gradient(limit: float, x_BxLxD: Array) -> Array:
    """The identity, but each token's gradient is shortened to at most `limit`."""
    return x_BxLxD


def _shortened(limit: float, _: None, d_BxLxD: Array) -> tuple[Array]:
    lengths_BxLx1 = jnp.linalg.norm(d_BxLxD.astype(float), axis=-1, keepdims=True)
    return ((d_BxLxD * (limit / lengths_BxLx1.clip(limit))).astype(d_BxLxD.dtype),)


_clip_gradient.defvjp(lambda _, x: (x, None), _shortened)


def _name_layers(blocks: Blocks) -> tuple[Block, ...]:
    seen: collections.Counter[str] = collections.Counter()
    named = []
    for specs in blocks:
        names = []
        for spec in specs:
            names.append(f"{spec.name}_{seen[spec.name]}")
            seen[spec.name] += 1
        named.append(tuple(names))
    return tuple(named)


def _is_residual(specs: Sequence[LayerSpec], layers: Sequence[Layer]) -> bool:
    if len({layer.residual for layer in layers}) > 1:
        raise UserError(
            f"{'+'.join(spec.name for spec in specs)} adds a layer that takes a residual "
            "connection to one that does not. Put a comma between them."
        )
    return layers[0].residual


def _build(spec: LayerSpec, config: Experiment, width: int, rngs: nnx.Rngs) -> Layer:
    kind = register.layer[spec.name]
    if kind.wraps and not spec.inner:
        raise UserError(f"{spec.name} wraps other layers: write {spec.name}(global,ffn), say.")
    if spec.inner and not kind.wraps:
        raise UserError(f"{spec.name} wraps no layers. Is a comma missing before its bracket?")
    layer = kind.build(layer_config(spec, config), width, rngs)
    inner = layer_kinds(config, spec.inner) if not kind.keeps_grid else ()
    if any(kind.image_order(settings, 1, 1) is not None for kind, settings in inner):
        raise UserError(f"{spec.name} skips tokens, so it cannot wrap a layer that reads a grid.")
    if spec.inner:
        # The outer stack asks whether the inner layers are causal.
        layer.inner = Stack(config, layer.inner_width or width, rngs, spec.inner, causal=False)
    return layer
