"""Pipeline parallelism: along the mesh axis `stage`, each stage holds some of a stack's repeats.

Of S stages, each takes the stream from the one before it. In training, A micro-batches stream
through them in A + S - 1 ticks, as in GPipe (Huang et al., 2019), and JAX differentiates that. A
stage keeps only its input of each tick, and runs the tick again in the backward pass.

An objective sees one micro-batch, so a step traces it once more for each run of repeats: the first
pass over the micro-batches collects the repeats' inputs, and the next is handed their results.
What a pass does not need, the compiler drops.

A stage that has no micro-batch works on a real one all the same, and its result is dropped. Zeros
could give a NaN gradient, and would all be routed to one expert.
"""

import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import PartitionSpec

from moe_transformer.core import sharding
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import Arrays
from moe_transformer.layers import State

_log = logging.getLogger(__name__)
_BY_STAGE, _BY_STAGE_SECOND = PartitionSpec("stage"), PartitionSpec(None, "stage")
Layers = dict[str, Any]
"""By their paths in a run of repeats, arrays whose first axis is over the layers."""


class Result(NamedTuple):
    """Of some layers. The statistics and the new buffers have a first axis over those."""

    stream: Any
    state: State
    stats: Any
    buffers: Arrays


Scan = Callable[[Layers, Any, Context, State], Result]
"""Runs any number of the repeats, on a stream and a state."""


def bubble(stages: int, micro_batches: int) -> float:
    """The share of the ticks in which a stage has no micro-batch."""
    return (stages - 1) / (micro_batches + stages - 1)


def through_stages(
    scan: Scan, layers: Layers, stream: Any, context: Context, state: State
) -> Result:
    """Returns what `scan` would, with no weight leaving its stage."""
    mesh, count = jax.sharding.get_abstract_mesh(), len(jax.tree.leaves(layers)[0])
    if "stage" in mesh.manual_axes or not sharding.spec(["layers"], [count], mesh)[0]:
        return scan(layers, stream, context, state)
    current = _PASS.get(None)
    if current and state is None and current.can_stream(layers):
        return current.enter(scan, layers, stream, context)
    return _relay(scan, layers, stream, context, state)


def over_micro_batches(
    loss_of: Callable[..., Any], weights: Any, buffers: Arrays, inputs: Any
) -> Any:
    """As a scan of `loss_of(buffers, *inputs)`, which gives `loss, (buffers, stats)`.

    It returns the summed loss, and the last buffers with the stacked statistics. The tree `weights`
    has the arrays that `loss_of` gives a model for every micro-batch.
    """
    known: list[Result] = []
    calls: list[_Call] = []

    def one(old: Arrays, own: Any) -> tuple[Arrays, Any]:
        shared = {id(array): array for array in jax.tree.leaves(weights)}
        token = _PASS.set(current := _Pass(own[1], shared, get_opaque_trace_state()))
        try:
            loss, (new, stats) = loss_of(old, *own[0])
        finally:
            _PASS.reset(token)
        if not current.met:
            return lax.stop_gradient(new), (loss, stats)
        call, varying = _sorted(current.met[0], shared, old, new)
        calls.append(call)
        return lax.stop_gradient(new), varying

    while True:
        # Nothing is kept of the other layers, or every micro-batch's logits would be.
        # Each pass is a new function, so that JAX traces it again.
        last, outputs = lax.scan(jax.checkpoint(functools.partial(one)), buffers, (inputs, known))
        if not calls:
            break
        known.append(_stream(calls[-1], buffers, outputs))
        calls.clear()
    if not known:
        _log.warning(
            "stages take turns, and do not work at once: the objective runs the model inside a "
            "transformation, or most weights differ between micro-batches."
        )
    losses, stats = outputs
    return losses.sum(), (last, stats)


class _Met(NamedTuple):
    scan: Scan
    layers: Layers
    stream: Any
    context: Context
    result: Result


@dataclasses.dataclass
class _Pass:
    """One trace of the objective. It knows the results of the first runs of repeats."""

    known: list[Result]
    shared: Container[int]
    """The `id` of each array that is the same for all micro-batches."""
    trace: Any
    met: list[_Met] = dataclasses.field(default_factory=list)
    """The runs after the known ones."""
    entered: int = 0

    def can_stream(self, layers: Layers) -> bool:
        """Any array that is not shared is stacked over the micro-batches, so those must be few.

        Nothing can be collected from inside an objective's own loop or `jit`.
        """
        sizes = [(a.size, id(a) in self.shared) for a in jax.tree.leaves(layers)]
        is_light = sum(size if is_shared else -size for size, is_shared in sizes) > 0
        return is_light and self.trace == get_opaque_trace_state()

    def enter(self, scan: Scan, layers: Layers, stream: Any, context: Context) -> Result:
        self.entered += 1
        if self.entered <= len(self.known):
            return self.known[self.entered - 1]
        result = scan(layers, stream, context, None)
        self.met.append(_Met(scan, layers, stream, context, result))
        return result


_PASS = contextvars.ContextVar[_Pass]("pass")


class _Call(NamedTuple):
    """A run of repeats, but for what differs between micro-batches."""

    scan: Scan
    weights: Layers
    buffers: dict[str, str]
    """From each one's path in the repeats to its path in the model."""
    carried: set[str]
    """Those that a micro-batch changes for the next."""


def _sorted(met: _Met, shared: Container[int], old: Arrays, new: Arrays) -> tuple[_Call, Any]:
    """Also returns a micro-batch's own inputs, among them arrays such as replayed routes."""
    names = {id(array): name for name, array in old.items()}
    call, own = _Call(met.scan, {}, {}, set()), Layers()
    for path, array in met.layers.items():
        if (name := names.get(id(array))) is None:
            (call.weights if id(array) in shared else own)[path] = array
            continue
        call.buffers[path] = name
        if new[name] is met.result.buffers.get(path):
            call.carried.add(path)
        elif new[name] is not array:
            raise UserError(
                f"the objective runs the model twice and changes {name}, in an order that stages "
                "cannot keep. Run it once, or use a --mesh without stage."
            )
    return call, (own, met.stream, met.context)


def _stream(call: _Call, buffers: Arrays, micro_batches: Any) -> Result:
    """Returns the stacked results of the stacked micro-batches."""
    own, streams, contexts = micro_batches
    count = len(contexts.positions)

    def on_a_stage(stage: Array, whole: Any, weights: Layers, first: Layers, own: Layers) -> Result:
        def tick(carry: Any, number: Array) -> tuple[Any, Result]:
            (arrived, old), held = carry, number.clip(0, count - 1)
            varying, (entering, context) = _at((own, whole), held)
            stream = optax.tree.where(stage == 0, entering, arrived)
            result = call.scan(weights | old | varying, stream, context, None)
            new = old | lax.stop_gradient({path: result.buffers[path] for path in call.carried})
            return (_hand_on(result.stream), optax.tree.where(number == held, new, old)), result

        numbers = jnp.arange(count + lax.axis_size("stage") - 1) - stage
        start = _at(whole[0], 0), first
        _, results = lax.scan(jax.checkpoint(tick), start, numbers)
        return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, stage, count), results)

    by_layer = call.weights, {path: buffers[name] for path, name in call.buffers.items()}, own
    specs = _BY_STAGE, _BY_STAGE, _BY_STAGE_SECOND
    return _on_stages(on_a_stage, (streams, contexts), by_layer, specs)


def _relay(scan: Scan, layers: Layers, stream: Any, context: Context, state: State) -> Result:
    """For one batch. After S - 1 turns every stage has its true input, and then runs for good."""

    def on_a_stage(stage: Array, whole: Any, layers: Layers, state: State) -> Result:
        entering, context = whole

        def run(stream: Any) -> Result:
            return scan(layers, stream, context, _swap_layers(state))

        def turn(_: Any, stream: Any) -> Any:
            return optax.tree.where(stage == 0, entering, _hand_on(run(stream).stream))

        result = run(lax.fori_loop(1, lax.axis_size("stage"), turn, entering))
        return result._replace(state=_swap_layers(result.state))

    by_layer = layers, _swap_layers(state)
    result = _on_stages(on_a_stage, (stream, context), by_layer, (_BY_STAGE, _BY_STAGE))
    return result._replace(state=_swap_layers(result.state))


def _on_stages(f: Callable[..., Result], whole: Any, by_layer: Any, specs: Any) -> Result:
    """`f(stage, whole, *by_layer)` on each stage, within which the compiler keeps the other axes.

    The stream is the last stage's. The rest of the result is sharded as the last of `specs`.
    """
    count = jax.sharding.get_abstract_mesh().shape["stage"]
    # Were it passed once, its gradient would need a `psum`, at which XLA aborts in bfloat16.
    copies = jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *jnp.shape(a))), whole)

    def own(first: Any, *by_layer: Any) -> Result:
        result = f(*_at(first, 0), *by_layer)
        return result._replace(stream=jax.tree.map(lambda a: a[None], result.stream))

    result = jax.shard_map(
        own,
        in_specs=(_BY_STAGE, *specs),
        out_specs=Result(_BY_STAGE, *[specs[-1]] * 3),
        axis_names={"stage"},
        check_vma=False,
    )((jnp.arange(count), copies), *by_layer)
    return result._replace(stream=_at(result.stream, -1))


def _hand_on(stream: Any) -> Any:
    return lax.ppermute(stream, "stage", [(s - 1, s) for s in range(1, lax.axis_size("stage"))])


def _at(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda a: a[index], tree)


def _swap_layers(state: State) -> State:
    """Between `[B, layers, ...]`, as a state is held, and `[layers, B, ...]`."""
    return jax.tree.map(lambda a: a.swapaxes(0, min(a.ndim - 1, 1)), state)
