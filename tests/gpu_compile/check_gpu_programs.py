"""XLA's GPU compiler, with no GPU. Only `scripts/test --gpu-compile` collects this file."""

import functools
import math
import os
import re

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import moe_transformer as moe
from moe_transformer.core.parameters import layout, with_arrays
from moe_transformer.core.sharding import make_mesh
from moe_transformer.core.tasks import Task
from moe_transformer.decoding import cached
from moe_transformer.distributed.topology import Topology
from moe_transformer.experiments import plan
from moe_transformer.experiments.planning.hlo import collective_bytes, host_waits
from moe_transformer.models import abstract_model
from moe_transformer.models.stacked_arrays import inserter, slicer
from moe_transformer.training.trainer import Trainer
from tests.accelerators import BLOCKS, LAYERS, step_config, traced_layer
from tests.bodies import orders
from tests.device import checks
from tests.tiny import pack

os.environ["XLA_FLAGS"] = ""  # The other tests' flags turn optimisation off.
jax.config.update("jax_enable_compilation_cache", False)
MIB = 2**20


def mesh_on(topology, text=None):
    return make_mesh(text, Topology.parse(topology).compile_only_devices())


def compiled_layer(name, backend, topology):
    mesh = mesh_on(topology)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return traced_layer(name, backend, NamedSharding(mesh, PartitionSpec())).lower().compile()


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", LAYERS)
def test_static_experts_never_wait_and_hold_less_than_the_tile_loop(name):
    ours, loop = (compiled_layer(name, backend, "a100:1") for backend in ("auto", "cpu"))
    print(
        f"static {temporaries(ours) / MIB:,.0f} MiB, tile loop {temporaries(loop) / MIB:,.0f} MiB"
    )
    assert host_waits(ours.as_text()) == 0 < host_waits(loop.as_text())
    assert temporaries(ours) <= temporaries(loop)


@pytest.mark.parametrize("name", LAYERS)
def test_the_hopper_kernels_assemble_without_spills(name, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    program = compiled_layer(name, "gpu", "h100:1")
    pattern = r"properties for (\w+)\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers"
    kernels = re.findall(pattern, "".join(capfd.readouterr()))
    print(f"{temporaries(program) / MIB:,.0f} MiB. Spilled bytes and registers: {kernels}")
    assert len(kernels) == 6 and all(spilled == "0" for _, spilled, _ in kernels)


def test_tokamax_compiles_to_its_own_kernels(monkeypatch):
    [card] = Topology.parse("h100:1").compile_only_devices()
    monkeypatch.setattr("jax.extend.backend.get_default_device", lambda: card)  # It asks that.
    program = compiled_layer("olmoe", "tokamax", "h100:1")
    print(f"{temporaries(program) / MIB:,.0f} MiB")
    assert "mosaic_gpu" in program.as_text() and temporaries(program) < 4096 * MIB


@pytest.mark.parametrize("cards", [1, 8])
@pytest.mark.parametrize("chip", ["a100", "h100"])
def test_a_whole_step(chip, cards):
    config = step_config({"train.batch_size": 4 * cards})
    trainer = Trainer(config, 512, mesh_on(f"{chip}:{cards}", f"expert={cards}"))
    text = (program := trainer.lower().compile()).as_text()
    print(f"{temporaries(program) / MIB:,.0f} MiB, {host_waits(text)} waits")
    assert host_waits(text) == (2 * BLOCKS if cards > 1 else 0)
    assert ("mosaic_gpu" in text) == (chip == "h100")
    assert ("all-to-all" in collective_bytes(text)) == (cards > 1)
    assert "2048,2048]" not in text and temporaries(program) < 768 * MIB


def test_a_scanned_step_on_two_hosts_with_the_ragged_exchange():
    settings = {"model.layers": "(local,moe)*5", "model.remat": "full", "moe.exchange": "ragged"}
    mesh = mesh_on("h100:2x4", "fsdp=2,expert=4")
    assert all(len({d.process_index for d in group}) == 1 for group in mesh.devices.reshape(2, 4))
    text = Trainer(step_config(settings), 512, mesh).lower().compile().as_text()
    assert 2 * 5 <= host_waits(text) <= 3 * 5 and "ragged-all-to-all" in collective_bytes(text)


@pytest.mark.parametrize("chip", ["a100", "rtx4090", "b200"])
def test_a_deterministic_step_has_no_scatter_by_atomics(chip):
    trainer = Trainer(step_config({"train.deterministic": True}), 512, mesh_on(f"{chip}:1"))
    text = trainer.lower().compile().as_text()
    scatters = [line for line in text.splitlines() if " scatter(" in line]
    print(*re.findall(r'"known_trip_count":\{"n":"(\d+)"', text))
    assert host_waits(text) == 0 and all("unique_indices=true" in line for line in scatters)


@pytest.mark.parametrize(
    ("name", "topology", "mesh", "settings"),
    [
        ("olmoe_1b_7b", "a100:8", None, {}),
        ("olmoe_1b_7b", "h100:8", None, {}),
        ("olmoe_1b_7b", "h100:8x8", "fsdp=8,expert=8", {}),
        ("olmoe_1b_7b", "h100:4x8", "stage=4,expert=8", {"train.accumulate": 32}),
        ("mixtral_8x7b", "h100:8x8", None, {"train.batch_size": 1024}),
        ("mixtral_8x7b", "b200:8", None, {}),
        ("mixtral_8x7b", "a100:8x8", None, {}),
        ("mixtral_8x7b", "h200:4x8", None, {}),
        ("attention_lm_moe_gpu", "rtx4090:1", None, {}),
        ("attention_lm_moe_32b_diet", "a100:8", "expert=8", {}),
        ("attention_lm_moe_32b_diet", "a100:8", "expert=8", {"moe.diet": False}),
    ],
)
def test_the_estimate_from_shapes_is_within_a_quarter(name, topology, mesh, settings):
    found = plan(moe.hparams(name).override(settings), topology, mesh)
    estimate = sum(found.estimated_bytes.values())
    print(found.mesh, found.accumulate, found.remat, found.fits, found.estimated_seconds)
    print(f"{found.bytes_per_device / 2**30:.1f} GiB, estimated as {estimate / 2**30:.1f}")
    assert found.compiled and estimate == pytest.approx(found.bytes_per_device, rel=0.25)


def exchanges_over_matmuls(settings):
    """For each all-to-all in a step's schedule: whether a matmul runs meanwhile."""
    sizes = {"model.layers": "moe", "model.hidden_size": 2048, "train.batch_size": 32}
    trainer = Trainer(step_config(sizes | settings), 512, mesh_on("h100:8", "expert=8"))
    entry = trainer.lower().compile().as_text().partition("\nENTRY ")[2]
    lines, found = entry[: entry.index("\n}")].splitlines(), []
    for end, line in enumerate(lines):
        if " all-to-all(" in line:
            found.append(False)
        elif done := re.search(r" (?:all-to-all|async)-done\(%(\S*all.to.all[^)]*)\)", line):
            start = next(i for i, other in enumerate(lines) if f"%{done[1]} = " in other)
            matmul = r'mosaic_gpu|target="__cublas|%gemm\S* = '
            found.append(bool(re.search(matmul, "".join(lines[start + 1 : end]))))
    return found


@pytest.mark.parametrize(
    ("chunks", "shared", "expected"),
    [
        (1, 0, "...x"),
        (
            2,
            0,
            ".xx..xxx",
        ),  # No expert has work at the start of a pass, or at the end of the first.
        (1, 512, "xxxx"),
        (2, 512, "xxxxxxxx"),
    ],
)
def test_matmuls_run_under_the_exchange(chunks, shared, expected):
    found = exchanges_over_matmuls({"moe.exchange_chunks": chunks, "moe.shared_size": shared})
    assert "".join(".x"[is_covered] for is_covered in found) == expected


def device_bytes(program):
    return program.memory_analysis().argument_size_in_bytes + temporaries(program)


@pytest.mark.parametrize(
    ("layers", "topology", "mesh"),
    [
        ("(global,moe)*16", "h100:1", None),
        ("(global,moe)*3", "a100:1", None),
        ("(global,moe)*16", "h100:2x4", "stage=2,fsdp=2,expert=2"),
    ],
)
def test_offloaded_moments_leave_the_device(layers, topology, mesh):
    """The batch is so small that no activations hide the moments that are in use."""
    small = {"model.layers": layers, "train.batch_size": 4, "train.seq_len": 128}
    plain, moved = (
        Trainer(
            moe.hparams("olmoe_1b_7b").override(small | {"train.offload": offload}),
            50304,
            mesh_on(topology, mesh),
        )
        .lower()
        .compile()
        for offload in ("none", "optimizer")
    )
    moments = moved.memory_analysis().host_argument_size_in_bytes
    saved = device_bytes(plain) - device_bytes(moved)
    print(f"{moments / MIB:,.0f} MiB of moments save {saved / moments:.1%} of that")
    assert moments > 0.6 * plain.memory_analysis().argument_size_in_bytes
    assert saved >= 0.8 * moments and moved.memory_analysis().host_temp_size_in_bytes < moments / 4


def compiled_decoding(model, rows, mesh):
    model = with_arrays(model, layout(model, mesh))
    prompts = pack(*[[[1]]] * rows, length=1) | {"task": Task()}
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        slots = jax.eval_shape(functools.partial(cached.prefill, max_length=16), model, prompts)
        return cached.step.lower(model, Task(), slots, orders(rows)).compile()


DECODING = {
    "one row": ({}, 1, "h100:1", None),
    "many rows": ({}, 32, "h100:1", None),
    "float32 weights": ({"rules.dtype..": "float32"}, 32, "a100:1", None),
    "adapters and biases": ({"lora.rank": 8, "moe.bias": True}, 4, "h100:1", None),
    "int4": ({"rules.dtype..": "int4"}, 4, "h100:1", None),
    "int8 in many rows": ({"rules.dtype..": "int8"}, 16, "h100:1", None),
    "a mesh": ({}, 8, "h100:8", "expert=4,tensor=2"),
    "stages": ({}, 2, "h100:2x2", "stage=2,expert=2"),
}


@pytest.mark.parametrize("name", DECODING)
def test_decoding_copies_no_layer(name):
    settings, rows, *mesh = DECODING[name]
    small = {"model.layers": "(global,moe)*6", "rules.dtype..": "bfloat16"}
    model = abstract_model(moe.hparams("olmoe_1b_7b").override(small | settings), 512)
    program = compiled_decoding(model, rows, mesh := mesh_on(*mesh))
    w_in = layout(model, mesh)["decoder/moe_0/w_in"]
    matrix = math.prod(w_in.sharding.shard_shape(w_in.shape)[1:]) * w_in.dtype.itemsize
    print(f"{temporaries(program) / MIB:,.1f} MiB, and a layer has 3 x {matrix / MIB:,.0f}")
    assert temporaries(program) < matrix / 2
    assert rows > 4 or "int" in name or temporaries(program) < MIB  # Nor a dense matrix.


@pytest.mark.parametrize("form", ["bfloat16", "int4"])
def test_adapters_train_on_the_hopper_kernel_with_no_copy_of_a_tile(form):
    """Packed matrices, of 256 MiB in bfloat16, are unpacked as they are needed."""
    settings = {"model.layers": "moe", "lora.rank": 8, "rules.dtype.w_(in|gate|out)$": form}
    settings |= {"train.batch_size": 1, "train.seq_len": 256}
    config = moe.hparams("olmoe_1b_7b").override(settings)
    program = Trainer(config, 512, mesh_on("h100:1")).lower().compile()
    print(f"{temporaries(program) / MIB:,.0f} MiB")
    made = re.search(
        r"= \w+\[\d+,(2048,1024|1024,2048)\]\S* (fusion|copy)", text := program.as_text()
    )
    assert "mosaic_gpu" in text and temporaries(program) < 3 * 256 * MIB
    assert form == "int4" or not made


def test_gpt_oss_gets_the_hopper_kernel():
    settings = {"model.layers": "moe", "train.batch_size": 1}
    trainer = Trainer(moe.hparams("gpt_oss_20b").override(settings), 512, mesh_on("h100:1"))
    assert "mosaic_gpu" in trainer.lower().compile().as_text()


def test_deepseek_v3_fits_256_cards_in_stages():
    settings = {"train.accumulate": 8, "train.offload": "optimizer", "moe.exchange_chunks": 2}
    config = moe.hparams("deepseek_v3").override(settings)
    found = plan(config, "h100:32x8", "stage=2,fsdp=2,expert=16,tensor=4")
    estimate = sum(found.estimated_bytes.values())
    print(f"{found.bytes_per_device / 2**30:.1f} GiB, estimated as {estimate / 2**30:.1f}")
    print(f"{found.host_bytes_per_device / 2**30:.1f} GiB on the host")
    assert found.compiled and found.fits and found.bubble == 1 / 9
    assert estimate == pytest.approx(found.bytes_per_device, rel=0.25)
    assert found.collective_bytes["collective-permute"]


def test_the_last_batch_of_a_ramp_is_planned():
    config = step_config({"train.batch_size": 4, "train.batch_ramp.10": 12})
    ramped, last = (
        plan(c, "a100:1", "data=1")
        for c in (config, step_config({"train.batch_size": 12, "train.accumulate": 3}))
    )
    assert ramped.compiled and ramped.bytes_per_device == last.bytes_per_device


@pytest.mark.parametrize("offload", ["none", "optimizer"])
@pytest.mark.parametrize("stages", [1, 4])
def test_moments_are_saved_and_restored_a_layer_at_a_time(stages, offload, capfd):
    """A layer's moment has 512 MiB."""
    config = moe.hparams("olmoe_1b_7b").override({"train.offload": offload})
    trainer = Trainer(config, 512, mesh := mesh_on(f"h100:{stages}", f"stage={stages}"))
    moment = trainer.layout.optimizer["direction"].mu["decoder/moe_0/w_in"]
    whole = NamedSharding(mesh, PartitionSpec())
    layer = jax.ShapeDtypeStruct(moment.shape[1:], moment.dtype, sharding=whole)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        number = layer.update(shape=(), dtype="int32")
        insert = inserter(moment.sharding).lower(moment, layer, number).compile()
        take = slicer(moment.sharding).lower(moment, number).compile()
    assert max(map(temporaries, (insert, take))) < (stages + 1.1) * 512 * MIB
    assert "host compute" not in capfd.readouterr().err


def test_offloaded_moments_start_with_one_stacked_array_on_the_device():
    config = moe.hparams("olmoe_1b_7b").override({"train.offload": "optimizer"})
    trainer = Trainer(config, 512, mesh := mesh_on("h100:1"))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        assert (
            temporaries(trainer.start_program.lower(trainer.layout.weights).compile()) < 9000 * MIB
        )


@pytest.mark.parametrize("kind", checks.ATTENTION.split())
def test_the_models_of_the_device_tests_train_and_decode(kind):
    config = checks.small({"model.layers": f"{kind},moe", "model.dtype": "bfloat16"})
    trainer = Trainer(config.override({"attention.mode": "blockwise"}), 256, mesh_on("h100:1"))
    assert "mosaic_gpu" in trainer.lower().compile().as_text()
    assert "mosaic_gpu" not in compiled_decoding(trainer.abstract_model, 2, trainer.mesh).as_text()
