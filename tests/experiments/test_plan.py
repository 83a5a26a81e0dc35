import json
import os

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec

from moe_transformer import UserError, hparams
from moe_transformer.cli import main
from moe_transformer.experiments import plan
from moe_transformer.experiments.collectives import collective_bytes, collectives
from moe_transformer.models import abstract_model, model_size
from moe_transformer.sharding import make_mesh
from moe_transformer.training.trainer import Trainer
from tests.tiny import tiny


def test_collectives_are_counted_once_for_each_turn_of_their_loops():
    def shard(x):
        def step(x, _):
            whole = jax.lax.all_gather(x, "data", tiled=True)
            return jax.lax.psum_scatter(jnp.sin(whole), "data", tiled=True), None

        return jax.lax.psum(jax.lax.scan(step, x, length=7)[0], "data")

    cut = PartitionSpec("data")
    f = jax.shard_map(shard, mesh=make_mesh("data=4"), in_specs=cut, out_specs=cut, check_vma=False)
    text = jax.jit(f).lower(jnp.zeros((8, 5))).compile().as_text()
    assert collective_bytes(text) == {"all-gather": 1120, "all-reduce": 40, "reduce-scatter": 1120}


def step_collectives(settings, mesh):
    program = Trainer(tiny(settings), 11, make_mesh(mesh)).lower().compile()
    return list(collectives(program.as_text()))


def test_expert_weights_stay_on_their_devices():
    """One expert's matrix is larger than all the tokens, and than any other weight."""
    moved = step_collectives({"model.layers": "moe", "moe.hidden_sizes": 4096}, "expert=4")
    assert 0 < max(size for _, size, _ in moved) < 16 * 4096 * 4


def test_local_attention_exchanges_only_halos():
    def gathered(kind):
        moved = step_collectives({"model.layers": kind, "train.seq_len": 256}, "context=4")
        return max(size for kind, size, _ in moved if kind in ("all-gather", "collective-permute"))

    keys = 8 * 256 * 16 * 4
    assert gathered("local[window=5,tile=8]") < keys / 8
    assert gathered("global[mode=blockwise,tile=8]") >= keys


@pytest.mark.parametrize(
    ("name", "vocab_size", "total", "active"),
    [("mixtral_8x7b", 32000, 46.7, 12.9), ("olmoe_1b_7b", 50304, 6.9, 1.3)],
)
def test_published_shapes_have_the_published_sizes(name, vocab_size, total, active):
    size = model_size(abstract_model(hparams(name), vocab_size), 4096)
    assert [round(size[f"params_{n}"] / 1e9, 1) for n in ("total", "active")] == [total, active]


def test_a_plan_for_four_chips(capsys):
    pytest.importorskip("libtpu", reason="libtpu, the TPU compiler, is not installed")
    settings = ["model.layers=moe", "moe.hidden_sizes=1024", "model.hidden_size=128"]
    command = ["plan", "--hparams=attention_lm_moe_debug", "--topology=v5e:2x2", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--mesh=expert=4", *(f"--set={setting}" for setting in settings)])
    result = json.loads(capsys.readouterr().out)
    weights = 2 * 3 * 128 * 1024 * 4  # Of one device's two experts.
    assert result["fits"] and 3 * weights < result["bytes_per_device"] < 12 * weights
    moved = result["collective_bytes"]
    rows = 2 * 64 * 2 * 128 * 4  # A device's assignments go out and back in each pass.
    assert 4 * rows <= moved.pop("ragged-all-to-all") <= 6 * rows
    assert sum(moved.values()) < weights / 6


@pytest.mark.parametrize(("topology", "kind"), [("v5e:4x8", "all-to-all"), ("v5p:4x4x4", "ragged")])
def test_slices_without_a_ragged_all_to_all_or_a_side_of_8(topology, kind):
    pytest.importorskip("libtpu", reason="libtpu, the TPU compiler, is not installed")
    settings = {"model.layers": "moe", "moe.num_experts": 8, "train.batch_size": 64}
    mesh = f"data={8 if kind == 'ragged' else 4},expert=8"
    moved = plan(tiny(settings | {"moe.backend": "reference"}), topology, mesh).collective_bytes
    assert any(name.startswith(kind) for name in moved)


def test_a_set_that_does_not_fit_says_by_how_much():
    pytest.importorskip("libtpu", reason="libtpu, the TPU compiler, is not installed")
    sizes = {"model.layers": "ffn*4", "model.hidden_size": 4096, "ffn.hidden_size": 32768}
    result = plan(tiny(sizes | {"model.dropout": 0}), "v5e:2x2")
    assert not result.fits
    assert result.bytes_per_device >= 4 * 3 * 4096 * 32768 * 12 > result.capacity_bytes


def test_a_plan_uses_the_whole_slice_and_leaves_the_environment_alone():
    pytest.importorskip("libtpu", reason="libtpu, the TPU compiler, is not installed")
    before = dict(os.environ)
    with pytest.raises(UserError, match="Use --mesh data=2,expert=4"):
        plan(tiny(), "v5e:2x4", "expert=4")
    assert dict(os.environ) == before


def test_an_unknown_chip_is_refused():
    with pytest.raises(UserError, match="the chips are v4, v5e"):
        plan(tiny(), "h100:8")
