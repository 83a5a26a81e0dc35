"""The thing under test, as a few compiled programs. A new shape or mode costs a compilation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import Arrays, arrays, with_arrays
from moe_transformer.experiments.checker.building import WholeModel, build, random_weights
from moe_transformer.experiments.checker.compiling import quick_jit
from moe_transformer.experiments.checker.documents import VOCAB_SIZE, Documents, Inputs
from moe_transformer.experiments.checker.failures import Broken
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.models.building import try_kernels

_TASKS, _GRID_WIDTH = 2, 3


class Mode(NamedTuple):
    causal: bool = True
    train: bool = False
    dtype: str = "float32"

    def __str__(self) -> str:
        """How it departs from causal evaluation in float32."""
        words = {
            "in a non-causal stack": not self.causal,
            "in training": self.train,
            f"in {self.dtype}": self.dtype != "float32",
        }
        return ", ".join(text for text, applies in words.items() if applies)


class Pass(NamedTuple):
    """All that a forward and a backward pass produce."""

    y: np.ndarray
    stats: Stats
    buffers: dict[str, np.ndarray]
    """The variables without a gradient, after the call."""
    grads: dict[str, np.ndarray]
    x_grad: np.ndarray


class Subject:
    def __init__(self, config: Experiment, whole_model: bool, without: str | None = None):
        self.without = functools.partial(Subject, config, whole_model)
        """Gives the subject less the layers that declare that they break a promise."""
        make = functools.partial(build, config, whole_model, without)
        self.module: Layer = quick_jit(make)("float32")
        self._modules = {
            "float32": self.module,
            "bfloat16": jax.eval_shape(lambda: make("bfloat16")),
        }
        for dtype, module in self._modules.items():
            try_kernels(module, dtype)
        self.weights = jax.device_put(random_weights(self.module, seed=0))
        layers = [m for _, m in nnx.iter_graph(self.module) if isinstance(m, Layer)]
        self._tasks = min((m.task_limit for m in layers if m.task_limit), default=_TASKS)
        self._has_grid = any(m.reads_coordinates for m in layers)
        self.block_sizes = sorted({size for m in layers for size in m.block_sizes if size > 0})
        self.width = config.model.hidden_size
        self._output_width = VOCAB_SIZE if whole_model else self.width
        self._forward, self._backward = quick_jit(self._call), quick_jit(self._differentiate)
        self._start = quick_jit(self._init_state)

        is_causal_model = isinstance(self.module, WholeModel) and self.module.model.causal
        asked = [Mode()] if is_causal_model else [Mode(), Mode(causal=False)]
        self.refusals = {mode: words for mode in asked if (words := self._refusal(mode))}
        self.modes = [mode for mode in asked if mode not in self.refusals]
        """The modes of evaluation that it accepts, the causal one first."""
        if not self.modes:
            raise UserError(self.refusals[Mode()])
        self.training = self.modes[0]._replace(train=True)

    def documents(self) -> Documents:
        """A fresh source, so that one promise's cases do not depend on another's."""
        return Documents(self.block_sizes, self.width, self._output_width)

    def outputs(self, mode: Mode, inputs: Inputs) -> np.ndarray:
        return _finite(self._forward(mode, self.weights, inputs, None)[0], inputs)

    def gradients(self, mode: Mode, inputs: Inputs, weights: Arrays | None = None) -> Pass:
        result = jax.device_get(self._backward(mode, weights or self.weights, inputs))
        _finite(result.y, inputs)
        return result

    def init_state(self, inputs: Inputs, max_length: int) -> State:
        return self._start(max_length, self.weights, inputs)

    def extend(self, inputs: Inputs, state: State) -> tuple[np.ndarray, State]:
        y_BxLxO, state = self._forward(Mode(), self.weights, inputs, state)
        return _finite(y_BxLxO, inputs), state

    def state_shapes(self, mode: Mode, inputs: Inputs) -> tuple[State, State]:
        """Of the empty state, and of the state after a call. It compiles nothing."""

        def states(weights: Arrays) -> tuple[State, State]:
            module = with_arrays(self._modules[mode.dtype], weights)
            state = module.init_state(self._context(mode, inputs), 2, mode.dtype)
            return state, self._call(mode, weights, inputs, state)[1]

        shapes = jax.eval_shape(states, self.weights)
        return jax.tree.map(lambda a: (a.shape, a.dtype), shapes)

    def _refusal(self, mode: Mode) -> str | None:
        documents = self.documents()
        try:
            self._forward.trace(mode, self.weights, documents.lay_out(documents.ragged()), None)
        except Exception as error:  # Any other error is met again, and reported, by each promise.
            return str(error) if isinstance(error, UserError) else None
        return None

    def _call(self, mode: Mode, weights: Arrays, inputs: Inputs, state: State) -> Any:
        module = with_arrays(self._modules[mode.dtype], weights)
        return module(jnp.asarray(inputs.x, mode.dtype), self._context(mode, inputs), state)[:2]

    def _init_state(self, max_length: int, weights: Arrays, inputs: Inputs) -> State:
        module = with_arrays(self.module, weights)
        return module.init_state(self._context(Mode(), inputs), max_length, jnp.float32)

    def _differentiate(self, mode: Mode, weights: Arrays, inputs: Inputs) -> Pass:
        context = self._context(mode, inputs)

        def objective(params: Arrays, x_BxLxD: Array) -> tuple[Array, Any]:
            module = with_arrays(self._modules[mode.dtype], weights | params)
            y_BxLxO, _, stats = module(x_BxLxD.astype(mode.dtype), context)
            y_BxLxO = y_BxLxO.astype(jnp.float32)
            loss = (y_BxLxO * inputs.probe).sum(-1).mean(where=context.valid)
            loss += sum(stats.losses.values())
            return loss, (y_BxLxO, stats, arrays(module, nnx.Not(nnx.Param)))

        params = {path: weights[path] for path in arrays(self.module, nnx.Param)}
        grads, results = jax.grad(objective, (0, 1), has_aux=True)(params, inputs.x)
        return Pass(*results, *grads)

    def _context(self, mode: Mode, inputs: Inputs) -> Context:
        """Tasks and coordinates follow from tokens and positions, so they move with a document."""
        positions, tokens = jnp.asarray(inputs.positions), jnp.asarray(inputs.tokens)
        return Context(
            positions=positions,
            segments=jnp.asarray(inputs.segments),
            causal=mode.causal,
            train=mode.train,
            key=jax.random.key(0) if mode.train else None,
            tokens=tokens,
            tasks=tokens % self._tasks,
            coordinates=jnp.stack(divmod(positions, _GRID_WIDTH), -1) if self._has_grid else None,
            memory=jnp.asarray(inputs.memory, mode.dtype),
            memory_segments=jnp.asarray(inputs.memory_segments),
        )


def _finite(y_BxLxO: Any, inputs: Inputs) -> np.ndarray:
    """The outputs, once those of the real tokens are known to be fit to compare."""
    y_BxLxO = np.asarray(y_BxLxO)
    bad_BxL = ~np.isfinite(y_BxLxO).all(-1) & (inputs.segments > 0)
    if bad_BxL.any():
        raise Broken(f"position {inputs.positions[bad_BxL].min()} is not finite", crashed=True)
    return y_BxLxO
