"""Imports, exports and upcycles generated checkpoints of several GB, under a cap on memory.

The cap is 1 GiB and twice the largest layer.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from bench_scale import under_caps

from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer
from moe_transformer.interop.files import write_tensors
from moe_transformer.interop.hf_config import experiment
from moe_transformer.interop.shape import read_shape
from moe_transformer.interop.tensors import places
from moe_transformer.interop.vocabularies import as_hugging_face
from moe_transformer.models import abstract_model
from moe_transformer.runs.deferred import Deferred

WIDTH, HIDDEN, EXPERTS = 1024, 2048, 16
LAYER_BYTES = 2 * 3 * WIDTH * HIDDEN * EXPERTS
SIZES = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_attention_heads": 8}


def generate(folder: Path, **keys: object) -> Path:
    family, shape = read_shape(keys := SIZES | keys)
    model = abstract_model(experiment(family, shape), shape.vocab_size)
    noise = np.random.default_rng(0).normal(0, 0.02, 2**22).astype(ml_dtypes.bfloat16)
    tensors = {
        place.name: Deferred(place.shape, noise.dtype, partial(np.resize, noise, place.shape))
        for place in places(family, model, shape.vocab_size, lambda _: False)
    }
    folder.mkdir()
    write_tensors(folder, tensors, 5 * 10**9)
    for name, text in as_hugging_face(ByteTokenizer()).files.items():
        (folder / name).write_text(text)
    (folder / "config.json").write_text(json.dumps(keys))
    return folder


def measure(depth: int, *arguments: str) -> None:
    cap = 2**30 + 2 * LAYER_BYTES
    seconds, peak = under_caps([sys.executable, "-m", "moe_transformer", *arguments], cap)
    size = sum(file.stat().st_size for file in Path("model").glob("*.safetensors")) / 1e9
    print(
        f"{arguments[0]:10} {depth:3} blocks of experts, from {size:3.1f} GB: {seconds:5.1f} s, "
        f"{peak:4.0f} MiB of {cap / 2**20:.0f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 20])
    for depth in parser.parse_args().depths:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            generate(
                Path("model"),
                model_type="mixtral",
                num_hidden_layers=depth,
                num_local_experts=EXPERTS,
            )
            measure(depth, "import-hf", "model", "--run-dir=run")
            measure(depth, "export-hf", "--run-dir=run", "--out=out")
            for name in ("model", "run", "out"):
                shutil.rmtree(name)
            generate(Path("model"), model_type="llama", num_hidden_layers=depth)
            under_caps(
                [sys.executable, "-m", "moe_transformer", "import-hf", "model", "--run-dir=run"]
            )
            measure(
                depth, "upcycle", "--run-dir=run", "--out=out", f"--set=moe.num_experts={EXPERTS}"
            )


if __name__ == "__main__":
    main()
