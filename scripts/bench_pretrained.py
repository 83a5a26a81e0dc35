"""Compares a pretrained model here, in llama.cpp and in transformers, at 16, 8 and 4 bits.

Its folder keeps the imported and quantised models, so a second call makes none again.
"""

import argparse
import ctypes
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import llama_peer
import numpy as np
import psutil
from benchmarking import matmul_peaks, time_interleaved
from pretrained_engines import FIRST_TOKEN, LORA_LENGTH, LORA_ROWS, MEASURES, seconds

import moe_transformer as moe
from moe_transformer.data import Tokenizer, read_text
from moe_transformer.runs.record import Record, read_record

WINDOW = 512
GGUF_TYPES = {"Q8_0": 7, "Q4_0": 2, "Q4_K_M": 15}
"""The numbers of llama.cpp's `llama_ftype`."""


class Row(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    """An engine, its model, and any settings."""
    stored_bytes: int
    measures: tuple[str, ...] = ("start", "speed", "loss")


class Limits(NamedTuple):
    """What this machine can do, and what the model asks of it."""

    bytes_per_second: float
    flops: float
    active_share: float
    token_flops: float
    """Of the weights' matmuls."""
    prefill_flops: float
    """Those without the logits'."""


def our_rows(model: str, folder: Path) -> Iterator[Row]:
    def row(name: str, run: Path, *settings: str, **more: Any) -> Row:
        files = (run / "checkpoints").rglob("*")
        size = sum(file.stat().st_size for file in files if file.is_file())
        return Row(f"ours, {name}", ("ours", run, *settings), size, **more)

    if not (imported := folder / "bfloat16").exists():
        moe.import_hf(model, imported)
    yield row("bfloat16 weights", imported, "model.remat=none", measures=(*MEASURES,))
    yield row(
        "and model.dtype=bfloat16",
        imported,
        "model.remat=none",
        "model.dtype=bfloat16",
        measures=("speed", "lora"),
    )
    for bits in (8, 4):
        if not (quantized := folder / f"{bits}_bits").exists():
            moe.quantize(imported, quantized, bits=bits)
        yield row(f"{bits} bits", quantized)
    yield row("4 bits, with remat", quantized, "model.remat=full", measures=("lora",))


def llama_rows(gguf: Path, folder: Path) -> Iterator[Row]:
    import llama_cpp

    yield Row("llama.cpp, BF16", ("llama.cpp", gguf), gguf.stat().st_size)
    for name, number in GGUF_TYPES.items():
        if not (path := folder / f"{name}.gguf").exists():
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = number
            if llama_cpp.llama_model_quantize(bytes(gguf), bytes(path), ctypes.byref(options)):
                sys.exit(f"error: llama.cpp cannot quantise {gguf}.")
        yield Row(f"llama.cpp, {name}", ("llama.cpp", path), path.stat().st_size)


def measured_limits(record: Record, vocab_size: int) -> Limits:
    """The bandwidth is that of reading 1 GiB on all cores. The peak is the best square matmul's."""
    pieces = np.array_split(np.ones(2**27, np.uint64), psutil.cpu_count())
    with ThreadPoolExecutor(len(pieces)) as pool:
        bandwidth = 2**30 / seconds(lambda: list(pool.map(np.max, pieces)))
    flops = 0.0
    for dtype in ("float32", "bfloat16"):
        runs, work = matmul_peaks(dtype)
        flops = max(flops, 1e3 * work / min(time_interleaved(runs, 2).values()))
    active, table = record.size["params_active"], vocab_size * record.config["model"]["hidden_size"]
    share = active / record.size["params_total"]
    return Limits(bandwidth, flops, share, 2 * active, 2 * (active - table))


def measured(measure: str, row: Row, ids: Path) -> dict[str, Any]:
    script = Path(__file__).with_name("pretrained_engines.py")
    command = [*map(str, (sys.executable, script, measure, ids, *row.arguments))]
    start, figures = time.perf_counter(), {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.strip() == FIRST_TOKEN:
                figures["start"] = time.perf_counter() - start
            elif line.startswith("{"):
                figures |= json.loads(line)
    if process.returncode:
        sys.exit(f"error: {row.name} failed.")
    return figures


def start_lines(rows: list[Row], ids: Path, limits: Limits) -> Iterator[str]:
    """The rows take turns. The first round warms the compiler's cache and the disk's."""
    yield "seconds to the first token: the median, the least and the most"
    rounds = [[measured("start", row, ids)["start"] for row in rows] for _ in range(4)]
    for row, times in zip(rows, np.transpose(rounds[1:]), strict=True):
        yield f"{np.median(times):6.1f}{times.min():6.1f}{times.max():6.1f}  {row.name}"


def speed_lines(rows: list[Row], ids: Path, limits: Limits) -> Iterator[str]:
    yield "peak GiB  prefill/s  of peak  decoding/s  of bandwidth"
    for row in rows:
        f = measured("speed", row, ids)
        compute = f["prefill"] * limits.prefill_flops / limits.flops
        memory = f["decoding"] * row.stored_bytes * limits.active_share / limits.bytes_per_second
        line = f"{f['peak']:8.2f}{f['prefill']:11.0f}{compute:9.0%}"
        yield f"{line}{f['decoding']:12.1f}{memory:14.0%}  {row.name}"


def loss_lines(rows: list[Row], ids: Path, limits: Limits) -> Iterator[str]:
    yield "    MB     loss  over the first row's, with its standard error"
    first = None
    for row in rows:
        losses = np.array(measured("loss", row, ids)["losses"])
        first = losses if first is None else first
        gain, error = (losses - first).mean(), (losses - first).std() / math.sqrt(len(losses))
        line = f"{row.stored_bytes / 1e6:6.0f}{losses.mean():9.4f}{gain:+9.4f}{error:8.4f}"
        yield f"{line}  {row.name}"


def lora_lines(rows: list[Row], ids: Path, limits: Limits) -> Iterator[str]:
    yield "LoRA step  of peak  peak GiB"
    for row in rows:
        f = measured("lora", row, ids)
        flops = 2 * limits.token_flops * LORA_ROWS * LORA_LENGTH / f["step"]
        yield f"{f['step']:7.2f} s{flops / limits.flops:9.0%}{f['peak']:10.2f}  {row.name}"


TABLES: dict[str, Callable[..., Iterator[str]]] = {
    "start": start_lines,
    "speed": speed_lines,
    "loss": loss_lines,
    "lora": lora_lines,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, required=True, help="Such as WikiText-2's test split.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--gguf", type=Path, help="The model in BF16, from llama.cpp's converter.")
    parser.add_argument(
        "--windows", type=int, default=24, help=f"Of {WINDOW} tokens, evenly spread."
    )
    parser.add_argument("--table", action="append", choices=TABLES, help="By default all.")
    parser.add_argument("--only", action="append", help="Runs the rows whose names have this text.")
    args = parser.parse_args()
    rows = list(our_rows(args.model, args.folder))
    in_torch = "transformers", args.model
    rows.append(
        Row(
            "transformers, bfloat16",
            (*in_torch, "bfloat16"),
            rows[0].stored_bytes,
            ("start", "speed", "lora"),
        )
    )
    rows.append(Row("transformers, float32", (*in_torch, "float32"), 0, ("lora",)))
    if args.gguf and llama_peer.is_installed():
        rows += llama_rows(args.gguf, args.folder)
    rows = [row for row in rows if not args.only or any(text in row.name for text in args.only)]

    tokenizer = Tokenizer.load(args.folder / "bfloat16" / "tokenizer")
    ids = tokenizer.encode("".join(read_text(args.text)))
    windows = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    chosen = windows[:: max(len(windows) // args.windows, 1)][: args.windows]
    np.save(path := args.folder / "ids.npy", chosen)
    limits = measured_limits(read_record(args.folder / "bfloat16"), tokenizer.vocab_size)
    print(
        f"memory {limits.bytes_per_second / 1e9:.1f} GB/s, matmul {limits.flops / 1e9:.0f} GFLOP/s"
    )
    for table in args.table or TABLES:
        for line in TABLES[table]([row for row in rows if table in row.measures], path, limits):
            print(line, flush=True)


if __name__ == "__main__":
    main()
