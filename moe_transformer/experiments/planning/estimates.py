"""What a step needs of each device, from the shapes of the model's weights alone.

So it serves any layer. The counts of live arrays below were read off XLA's GPU compiler, which
`scripts/test --gpu-compile` holds them to.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from moe_transformer.core import sharding
from moe_transformer.core.parameters import logical_axes, matmul_flops, shape_of
from moe_transformer.distributed.topology import Topology
from moe_transformer.layers import Layer
from moe_transformer.models.by_layer import layer_modules, layer_variables, shared_modules
from moe_transformer.models.pipeline import bubble
from moe_transformer.models.stack import Stack
from moe_transformer.optim.state_axes import state_axes
from moe_transformer.training.trainer import Trainer

_BLOCK_WIDTHS = 6  # What a block keeps for its norm and its residual, in vectors of the width.
_PROJECTION_COPIES = 2  # A projection's output, and what an activation or RoPE makes of it.
_ROW_WIDTHS = 4  # In the backward pass: an assignment's input and output, and their gradients.
_ROW_PRODUCTS = 3  # And its pre-activation, that one's gradient, and the hidden units.
_GATHERED_COPIES = 3  # Under fsdp: a layer's weights, the next layer's, and the gradient.
_VECTOR_MOVES = 16  # Reads and writes of a block's or an assignment's vector, in both passes.
_STREAM_COPIES = 6  # What enters a pipeline, each tick and the last layers, with the gradients.
_SCRATCH_BYTES = 2**28  # Attention's scores and the libraries' workspaces.


class Setup(NamedTuple):
    """How a step is laid out on the devices."""

    mesh: Mapping[str, int]
    accumulate: int
    remat: str

    def shards(self, *axes: str | None) -> int:
        return math.prod(self.mesh[name] for axis in axes for name in sharding.RULES[axis])

    @property
    def bubble(self) -> float:
        return bubble(self.mesh["stage"], self.accumulate)

    def runs(self, count: "_Count") -> float:
        """How many of these layers a device runs for each micro-batch, idle ticks included."""
        return count.others + count.repeated / self.mesh["stage"] / (1 - self.bubble)

    def keeps(self, count: "_Count") -> float:
        """How many of their activations it keeps at once."""
        return count.others + count.repeated / self.mesh["stage"]

    @property
    def passes(self) -> int:
        """Through the layers. A stage runs each of its ticks again, besides any remat."""
        return 2 + (self.remat != "none") + (self.mesh["stage"] > 1)


class _Count(NamedTuple):
    repeated: int
    """Those that stages share out. Every stage runs all the others."""
    others: int

    @classmethod
    def of(cls, are_repeated: Sequence[bool]) -> "_Count":
        return cls(sum(are_repeated), len(are_repeated) - sum(are_repeated))


class _Matrix(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    uses: float
    """How many of its [in, out] matrices one token meets."""

    @property
    def is_expert(self) -> bool:
        return "experts" in self.axes

    def outputs(self, setup: Setup) -> float:
        """For one token, on one device."""
        return (
            self.uses
            * self.shape[-1]
            / (1 if self.axes[-1] == "width" else setup.shards(self.axes[-1]))
        )

    def gathered(self, setup: Setup) -> float:
        """Its size on a device that is using it."""
        return math.prod(self.shape) / setup.shards(*(a for a in self.axes if a != "width"))


class Estimator:
    def __init__(self, trainer: Trainer, topology: Topology) -> None:
        """The trainer's own mesh, accumulation and remat are not used."""
        self._topology, self._config, model = topology, trainer.config, trainer.abstract_model
        self._bytes = np.dtype(self._config.model.dtype).itemsize
        self._width, self._vocab_size = self._config.model.hidden_size, trainer.vocab_size
        self.tokens = trainer.abstract_arguments()[1]["tokens"].size
        self.forward_flops = trainer.size["flops_per_token"]

        state, axes = trainer.layout, logical_axes(model)
        weights = state.weights

        def by_axes(tree: Any, itemsize: int | None = None) -> Mapping[Any, int]:
            totals: collections.Counter[Any] = collections.Counter()
            for path, leaf in jax.tree.leaves_with_path(tree):
                leaf_axes = state_axes(path, leaf.shape, weights, axes)
                totals[leaf_axes] += leaf.size * (itemsize or leaf.dtype.itemsize)
            return totals

        def by_memory(is_host: bool) -> Any:
            return jax.tree.map(
                lambda a: (
                    a if (a.sharding.memory_kind == sharding.HOST_MEMORY) == is_host else None
                ),
                (state.optimizer, state.ema),
            )

        self._weights = by_axes(state.weights)
        self._optimizer, self._offloaded = by_axes(by_memory(False)), by_axes(by_memory(True))
        self._gradients, self._sums = by_axes(state.params), by_axes(state.params, 4)

        nodes = layer_modules(model).items()
        repeated = {path for _, paths in shared_modules(model) if len(paths) > 1 for path in paths}
        stacks = ((path, node) for path, node in nodes if isinstance(node, Stack))
        blocks = [f"{path}/{block[0]}" for path, stack in stacks for block in stack.blocks]
        self._blocks = _Count.of([path in repeated for path in blocks])
        layers = {path for path, node in nodes if isinstance(node, Layer)}
        owned: dict[str, list[_Matrix]] = collections.defaultdict(list)
        self._dense_flops = 0.0
        for path, param in layer_variables(model, nnx.Param).items():
            if len(shape := shape_of(param)) > 1:
                facts, owner = param.get_metadata(), path
                while owner and owner not in layers:
                    owner = owner.rpartition("/")[0]
                uses = math.prod(shape[:-2]) * facts.get("active", 1) * (not facts.get("lookup"))
                owned[owner].append(matrix := _Matrix(shape, facts.get("axes", (None,)), uses))
                self._dense_flops += 0 if matrix.is_expert else matmul_flops(param)
        self._tables = owned.pop("", [])
        alike = collections.defaultdict(list)
        for path, matrices in owned.items():
            alike[tuple(matrices)].append(path in repeated)
        self._layers = {layer: _Count.of(flags) for layer, flags in alike.items()}

    def memory(self, setup: Setup) -> dict[str, int]:
        """Bytes on one device."""
        gradients = _sharded(self._gradients, setup)
        parts = {
            "weights": _sharded(self._weights, setup),
            "gradients": gradients + _sharded(self._sums, setup) * (setup.accumulate > 1),
            "optimizer": _sharded(self._optimizer, setup),
            "activations": self._activations(setup),
        }
        return {name: round(size) for name, size in parts.items()}

    def host_memory(self, setup: Setup) -> int:
        """Bytes that one device keeps in its host's memory."""
        return round(_sharded(self._offloaded, setup))

    def traffic(self, setup: Setup) -> dict[tuple[str, str], float]:
        """Bytes that one device hands to collectives in a step, by mesh axis and kind."""
        mesh, passes = setup.mesh, setup.passes
        vectors = self._micro_batch(setup) * self._width * self._bytes
        layers, blocks = self._run_by(setup), setup.runs(self._blocks)
        matrices = [(m, n) for layer, n in layers for m in layer]
        used = sum(n * m.gathered(setup) for m, n in matrices) * self._bytes
        used += sum(m.gathered(setup) for m in self._tables) * self._bytes
        sent = sum(n * self._expert_channels(layer) for layer, n in layers)
        sent *= self._micro_batch(setup) * self._bytes
        dense = {axes: size for axes, size in self._gradients.items() if "experts" not in axes}
        each = {
            ("stage", "collective-permute"): 2 * vectors / (1 - setup.bubble),
            ("stage", "all-reduce"): 2 * vectors,
            ("data", "all-reduce"): _sharded(self._gradients, setup),
            ("fsdp", "all-gather"): used * (passes - 1),
            ("fsdp", "reduce-scatter"): used,
            ("expert", "all-reduce"): _sharded(dense, setup),
            ("expert", "all-to-all"): 2 * passes * sent * self._slack(setup),
            ("tensor", "all-reduce"): passes * blocks * vectors,
            ("context", "all-gather"): passes * blocks * vectors * mesh["context"],
            ("context", "all-reduce"): _sharded(self._gradients, setup),
        }
        return {key: size * setup.accumulate for key, size in each.items() if mesh[key[0]] > 1}

    def network_seconds(self, setup: Setup) -> float:
        """Ring algorithms, within a host and then between hosts, one after another."""
        chip, total = self._topology.chip, 0.0
        islands = self._topology.devices // self._topology.island
        for (axis, kind), size in self.traffic(setup).items():
            slow = sharding.across_islands(setup.mesh, islands)[axis]
            fast = setup.mesh[axis] // slow
            near, far = 1 - 1 / fast, 1 - 1 / slow
            near, far = (near / slow, far) if kind == "all-to-all" else (near, far / fast)
            seconds = size * (near / chip.link + (far and far / chip.network))
            total += seconds * (2 if kind == "all-reduce" else 1)
        return total

    def cost(self, setup: Setup, flops_per_second: float) -> float:
        """Seconds of a step with no overlap, to rank setups by."""
        again = {"none": 0, "dots": self.forward_flops - self._dense_flops}
        flops = self.tokens * (3 * self.forward_flops + again.get(setup.remat, self.forward_flops))
        flops += self.tokens * self.forward_flops * (setup.mesh["stage"] > 1)
        flops *= self.stretch(setup)
        weights = sum(n * m.gathered(setup) for layer, n in self._run_by(setup) for m in layer)
        # Each micro-batch reads the weights in both passes, and adds to their gradients.
        moved = weights * (2 * self._bytes + 8) * setup.accumulate
        # Work on whole vectors, such as norms and dispatch, is repeated along `tensor`.
        rows = setup.runs(self._blocks) + sum(n * self._choices(m) for m, n in self._run_by(setup))
        vectors = self._micro_batch(setup) * setup.accumulate * self._width * self._bytes
        moved += _VECTOR_MOVES * rows * vectors
        network = self.network_seconds(setup)
        return flops / flops_per_second + moved / self._topology.chip.bandwidth + network

    def stretch(self, setup: Setup) -> float:
        """By what stages multiply the FLOPs: the bubble, and the layers that all of them run."""

        def work(matrices: Sequence[_Matrix]) -> float:
            return sum(m.uses * m.shape[-2] * m.shape[-1] for m in matrices)

        staged = setup.mesh["stage"] * sum(n * work(layer) for layer, n in self._run_by(setup))
        plain = sum(sum(count) * work(layer) for layer, count in self._layers.items())
        return (staged + work(self._tables)) / (plain + work(self._tables))

    def _run_by(self, setup: Setup) -> list[tuple[tuple[_Matrix, ...], float]]:
        return [(layer, setup.runs(count)) for layer, count in self._layers.items()]

    def _micro_batch(self, setup: Setup) -> float:
        """Its tokens on one device."""
        return self.tokens / setup.accumulate / setup.shards("batch", "length")

    def _slack(self, setup: Setup) -> float:
        return self._config.moe.exchange_slack if setup.mesh["expert"] > 1 else 1

    @staticmethod
    def _choices(layer: tuple[_Matrix, ...]) -> float:
        return max(matrix.uses * matrix.is_expert for matrix in layer)

    def _expert_channels(self, layer: tuple[_Matrix, ...]) -> float:
        """How many a token sends to the layer's experts, which may work in a latent width."""
        reading = (m.shape[-2] for m in layer if m.is_expert and m.axes[-2] == "width")
        return self._choices(layer) * next(reading, self._width)

    def _activations(self, setup: Setup) -> float:
        """What the forward pass keeps, and on top of it the largest layer's work or the logits."""
        tokens, size, is_gathered = self._micro_batch(setup), self._bytes, setup.mesh["fsdp"] > 1
        slack, is_exchanged = self._slack(setup), setup.mesh["expert"] > 1
        widths = _BLOCK_WIDTHS if setup.remat == "none" else 1
        streams = _STREAM_COPIES * setup.accumulate * (setup.mesh["stage"] > 1)
        kept = (setup.keeps(self._blocks) * widths + streams) * self._width * tokens * size
        works = [0.0]
        for layer, count in self._layers.items():
            dense = sum(m.outputs(setup) for m in layer if not m.is_expert)
            products = sum(m.outputs(setup) for m in layer if m.is_expert and m.axes[-1] != "width")
            rows = self._expert_channels(layer)
            weights = sum(m.gathered(setup) for m in layer)
            saved = (
                _PROJECTION_COPIES * dense + slack * products + (1 + slack) * rows * is_exchanged
            )
            saved = (tokens * saved + weights * is_gathered) * size
            by_remat = {"none": saved, "dots": tokens * dense * size, "full": 0}
            kept += setup.keeps(count) * by_remat[setup.remat]
            each = _ROW_WIDTHS * (1 + is_exchanged) * rows + _ROW_PRODUCTS * products
            each = slack * each + 2 * _PROJECTION_COPIES * dense + _BLOCK_WIDTHS * self._width
            # A layer's gradient is first summed in float32, apart from the rest.
            works.append(
                tokens * each * size + weights * (4 + _GATHERED_COPIES * size * is_gathered)
            )
        pieces = setup.shards("vocab", "layers") * self._config.model.output_chunks
        logits = tokens * self._vocab_size / pieces
        tables = 2 * 4 * sum(m.gathered(setup) for m in self._tables) * is_gathered
        return kept + max(*works, logits * (4 + size)) + tables + _SCRATCH_BYTES


def _sharded(bytes_by_axes: Mapping[Any, int], setup: Setup) -> float:
    """The stages share the vocabulary too."""
    return sum(
        size / setup.shards(*axes, "layers" if "vocab" in axes and "layers" not in axes else None)
        for axes, size in bytes_by_axes.items()
    )
