import json
import math
import os

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec

from moe_transformer import UserError, hparams
from moe_transformer.cli import main
from moe_transformer.core.sharding import make_mesh, mesh_sizes
from moe_transformer.distributed.chips import CHIPS, peak_flops
from moe_transformer.distributed.topology import Topology
from moe_transformer.experiments import plan
from moe_transformer.experiments.planning.hlo import collective_bytes, collectives
from moe_transformer.models import abstract_model, model_size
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
    result = plan(tiny(sizes | {"model.dropout": 0}), "v5e:2x2", "data=4")
    assert not result.fits
    assert result.bytes_per_device >= 4 * 3 * 4096 * 32768 * 12 > result.capacity_bytes


def test_a_plan_uses_the_whole_slice_and_leaves_the_environment_alone():
    pytest.importorskip("libtpu", reason="libtpu, the TPU compiler, is not installed")
    before = dict(os.environ)
    with pytest.raises(UserError, match="Use --mesh data=2,expert=4"):
        plan(tiny(), "v5e:2x4", "expert=4")
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("topology", "options", "message"),
    [
        ("h900:8", {}, "the chips are a100"),
        ("h100", {}, "needs a shape"),
        ("h100:2x2x2", {}, "hosts by cards"),
        ("h100:0", {}, "needs a shape"),
        ("h100:12", {}, "HOSTSxCARDS"),
        ("v5p:999x999x999", {}, "more than 131,072 devices"),
        ("h100:7", {}, "no mesh of 7 devices"),
        ("h100:8", {"mesh": "expert=4"}, "Use --mesh data=2,expert=4"),
        ("h100:8", {"mesh": "expert=8"}, "does not divide"),
        ("h100:8", {"tokens": float("nan")}, "positive number"),
        ("h100:8", {"utilisation": 40}, "up to 1"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(topology, options, message):
    with pytest.raises(UserError, match=message):
        plan(tiny(), topology, quick=True, **options)


def test_a_quick_plan_counts_the_state_that_a_trainer_would_hold():
    config, mesh = tiny({"train.ema_decay": 0.9}), "fsdp=2,expert=2,tensor=2"
    state = Trainer(config, config.data.expected_vocab_size(), make_mesh(mesh)).layout

    def held(tree):
        return sum(4 * math.prod(a.sharding.shard_shape(a.shape)) for a in jax.tree.leaves(tree))

    parts = plan(config, "a100:8", mesh, quick=True).estimated_bytes
    assert parts["weights"] == held(state.weights) and parts["gradients"] == held(state.params)
    assert parts["optimizer"] == held((state.optimizer, state.ema))


def test_a_proposal_fits_keeps_what_was_asked_and_stays_on_the_fast_links():
    config = hparams("olmoe_1b_7b").override({"model.layers": "(global,moe)*8"})
    free = plan(config, "a100-40gb:4x8", quick=True, tokens=1e11, utilisation=0.5)
    sizes = mesh_sizes(free.mesh, 32, whole=True)
    assert free.fits and sizes["expert"] * sizes["tensor"] <= 8
    flops = 3e11 * model_size(abstract_model(config, 50304), 4096)["flops_per_token"]
    assert free.days == pytest.approx(flops / (32 * 312e12 * 0.5) / 86400)
    kept = plan(config, "a100-40gb:4x8", quick=True, keep=["train.accumulate", "model.remat"])
    assert (kept.accumulate, kept.remat) == (1, "full") != (free.accumulate, free.remat)
    assert not plan(config, "rtx4090:1", quick=True).fits


def test_without_the_compiler_the_command_says_so_and_estimates(capsys, monkeypatch):
    monkeypatch.setattr(Topology, "missing_compiler", lambda _: "an extra")
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "--hparams=attention_lm_moe_debug", "--topology=v5e:2x2", "--tokens=1e9"])
    out, err = capsys.readouterr()
    assert "fits on 4 devices" in out and "days" in out and "by compiler" not in out
    assert "The compiler needs an extra" in err


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        *[("NVIDIA A100 80GB PCIe", 312), ("NVIDIA A10", 125), ("NVIDIA A10G", 70)],
        *[("NVIDIA H100 PCIe", 756), ("NVIDIA GH200 480GB", 989), ("NVIDIA H20", 148)],
        *[("NVIDIA L4", 121), ("NVIDIA L40S", 362), ("NVIDIA GB200", 2500), ("TPU v5", 459)],
        *[("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 0), ("NVIDIA RTX A4000", 0), ("cpu", 0)],
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0),
    ],
)
def test_a_card_is_not_taken_for_its_namesake(kind, teraflops):
    assert peak_flops(kind) == teraflops * 1e12
    assert all(peak_flops(chip.kind) for chip in CHIPS.values())
