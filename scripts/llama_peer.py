"""llama.cpp as a peer, through llama-cpp-python: a Mixtral with random weights."""

import contextlib
import importlib
import importlib.util
import logging
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from benchmarking import Mixtral, OwnTime

CPU_FEATURES = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
VECTOR_INSTRUCTIONS = {"AVX2": "AVX2", "AVX512F": "AVX512", "ASIMD": "NEON"}
"""llama.cpp's name for each, by NumPy's."""
INSTALL = "pip install llama-cpp-python gguf"


def is_installed() -> bool:
    """Exits if the build would lose to us only because it does not use this CPU."""
    if not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        print(f"Not timing llama.cpp: it needs {INSTALL}.", file=sys.stderr)
        return False
    system_info = _library().llama_print_system_info().decode()
    enabled = re.findall(r"(\w+) = 1\b", system_info)
    available = [name for key, name in VECTOR_INSTRUCTIONS.items() if CPU_FEATURES.get(key)]
    if unused := [name for name in available if name not in enabled]:
        sys.exit(
            f"error: this llama.cpp is no fair peer: it was built without {' and '.join(unused)}, "
            f"which this CPU has. Its system info is {system_info.strip(' |')}. Uninstall it, and "
            f"build one for this CPU by {INSTALL}."
        )
    print(f"llama-cpp-python {_library().__version__}, {system_info.strip(' |')}")
    return True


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


def milliseconds(path: Path, ids_BxL: np.ndarray, new: int, flash_attention: bool) -> OwnTime:
    """Times the prompts and `new` tokens a row. Loading the model and sampling are not counted."""
    llama, (rows, length) = _library(), ids_BxL.shape
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = 256 * rows, rows
    settings.n_threads = settings.n_threads_batch = os.cpu_count()
    settings.flash_attn_type = int(flash_attention)
    with contextlib.ExitStack() as stack:
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not model:
            sys.exit(f"error: llama.cpp cannot load {path}.")
        stack.callback(llama.llama_model_free, model)
        context = llama.llama_init_from_model(model, settings)
        stack.callback(llama.llama_free, context)
        batches = [_batch(ids_BxL, 0)]
        for step in range(new - 1):  # The prompts give the first new token.
            batches.append(_batch(ids_BxL[:, step % length, None], length + step))
        for batch in batches:
            stack.callback(llama.llama_batch_free, batch)
        _decode(context, batches)  # The first pass warms it up.
        return OwnTime(1e3 * _decode(context, batches))


def _batch(ids_BxL: np.ndarray, first_position: int) -> Any:
    """Makes a batch in which each row is a sequence, and asks for its last token's logits."""
    batch = _library().llama_batch_init(ids_BxL.size, 0, 1)
    batch.n_tokens = ids_BxL.size
    for index, ((row, column), token) in enumerate(np.ndenumerate(ids_BxL)):
        batch.token[index], batch.pos[index] = int(token), first_position + column
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        batch.logits[index] = column == ids_BxL.shape[1] - 1
    return batch


def _decode(context: Any, batches: list[Any]) -> float:
    """Returns the seconds that the batches take, from an empty cache."""
    llama = _library()
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    start = time.perf_counter()
    for batch in batches:
        if code := llama.llama_decode(context, batch):
            sys.exit(f"error: llama_decode failed with code {code}.")
        llama.llama_synchronize(context)
    return time.perf_counter() - start


def _library() -> Any:
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    return importlib.import_module("llama_cpp")
