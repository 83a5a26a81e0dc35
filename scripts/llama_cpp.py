"""llama.cpp as a peer: a Mixtral with random weights, timed by its own benchmark."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from benchmarking import Mixtral, OwnTime

PROGRAM = "llama-batched-bench"


def is_installed() -> bool:
    if not (found := shutil.which(PROGRAM) and importlib.util.find_spec("gguf")):
        print(f"Not timing llama.cpp: it needs {PROGRAM} and pip install gguf.", file=sys.stderr)
    return bool(found)


def write_model(shape: Mixtral, weights: str, path: Path) -> int:
    """A GGUF file whose matrices have the dtype `weights`. Returns its parameter count."""
    import gguf

    d, f, e = shape.width, shape.hidden, shape.experts
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(shape.length)
    writer.add_embedding_length(d)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(f)
    writer.add_head_count(shape.heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(e)
    writer.add_expert_used_count(shape.k)
    writer.add_vocab_size(shape.vocab)
    writer.add_tokenizer_model("no_vocab")
    layer = {"attn_norm": [d], "ffn_norm": [d], "ffn_gate_inp": [e, d]}
    layer |= {f"attn_{name}": [d, d] for name in ("q", "k", "v", "output")}
    layer |= {"ffn_gate_exps": [e, f, d], "ffn_up_exps": [e, f, d], "ffn_down_exps": [e, d, f]}
    shapes = {f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()}
    shapes |= {"token_embd": [shape.vocab, d], "output": [shape.vocab, d], "output_norm": [d]}
    kinds = {"float32": gguf.GGMLQuantizationType.F32, "bfloat16": gguf.GGMLQuantizationType.BF16}
    for name, size in shapes.items():
        is_norm = len(size) == 1
        values = np.ones(size) if is_norm else rng.standard_normal(size) / size[-1] ** 0.5
        kind = kinds["float32" if is_norm or name.endswith("gate_inp") else weights]
        stored = gguf.quantize(values.astype(np.float32), kind)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sum(int(np.prod(size)) for size in shapes.values())


def milliseconds(path: Path, batch: int, prompt: int, new: int, flash: str) -> OwnTime:
    """For the prompts and the new tokens, by its own clock, so without loading the model."""
    sizes = {"-npp": prompt, "-ntg": new, "-npl": f"{batch},{batch}", "-c": 256 * batch}
    options = sizes | {"-m": path, "-t": os.cpu_count(), "-fa": flash, "--output-format": "jsonl"}
    command = [PROGRAM, *(str(word) for option in options.items() for word in option)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not rows:
        sys.exit(f"error: {PROGRAM} failed: {done.stderr[-500:]}")
    return OwnTime(1e3 * rows[-1]["t"])  # The first row warms it up.
