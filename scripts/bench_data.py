"""Times the data path at a usual size and at ten times it, under bench_scale.py's caps.

The text is Python's own library, repeated. datatrove is timed if it is installed, with no cap on
its memory.
"""

import argparse
import importlib.util
import itertools
import json
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
from bench_scale import measure, under_caps

import moe_transformer as moe
from moe_transformer.data import ExampleProblem, Source
from moe_transformer.data.preparing.groups import SHARD_TOKENS
from moe_transformer.data.shards.manifest import MANIFEST_FILE, Manifest
from moe_transformer.data.text.encoding import usable_cores
from moe_transformer.storage.checksums import BLOCK_BYTES, block_crcs

MEGABYTES, FILES, DOCUMENT_CHARACTERS, LENGTH = 10, 4, 3000, 4096
TRAIN = "train", "--hparams=attention_lm_moe_debug", "--set=model.layers=moe", "--steps=2"
BOUNDED = "--set=train.eval_batches=1"
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader, ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer
if __name__ == "__main__":
    data, out, spec, tasks = sys.argv[1:]
    reader = (ParquetReader if "parquet" in data else JsonlReader)(data)
    writer = DocumentTokenizer(out, spec, eos_token="<|endoftext|>", shuffle_documents=False)
    LocalPipelineExecutor([reader, writer], int(tasks), logging_dir=out + "/logs").run()
"""


def library_documents() -> list[str]:
    text = "".join(
        map("".join, moe.register.problem["python_stdlib"](moe.Experiment()).documents("train"))
    )
    return [text[i : i + DOCUMENT_CHARACTERS] for i in range(0, len(text), DOCUMENT_CHARACTERS)]


def write_corpus(folder: Path, kind: str, documents: list[str], times: int) -> Path:
    folder.mkdir()
    endless = itertools.cycle(documents)
    for number in range(FILES):
        count = times * MEGABYTES * 10**6 // DOCUMENT_CHARACTERS // FILES
        texts, path = list(itertools.islice(endless, count)), folder / f"{number}.{kind}"
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=1000)
            continue
        with pyarrow.CompressedOutputStream(str(path), "zstd") as file:
            file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    return folder


def shown(seconds: float, mebibytes: float) -> str:
    return f"{seconds:6.1f} s {mebibytes:5.0f} MiB"


def compare_preparing(corpus: Path, spec: str) -> None:
    ours = measure(
        "prepare", f"--data={corpus}", f"--out={corpus}.out", f"--set=data.tokenizer=hf:{spec}"
    )
    line = f"prepare {corpus.name:16}{shown(*ours)}"
    if importlib.util.find_spec("datatrove"):
        Path("peer.py").write_text(DATATROVE)
        # One task leaves the cores to the tokenizer's threads.
        peer = min(
            under_caps(
                [sys.executable, "peer.py", str(corpus), f"{corpus}.{n}", spec, str(n)], math.inf
            )
            for n in {1, min(usable_cores(), FILES)}
        )
        theirs = sum(file.stat().st_size for file in Path(f"{corpus}.1").glob("*.ds")) // 2
        if theirs != Manifest.read(Path(f"{corpus}.out")).tokens["train"]:
            sys.exit("error: datatrove made another number of tokens.")
        line += f"   datatrove {shown(*peer)}   {peer[0] / ours[0]:.2f}x as fast"
    print(line, flush=True)


def sparse_shards(like: Path, tokens: int) -> Path:
    """Zeros, which take no room on the disk."""
    manifest, folder = Manifest.read(like), Path(f"sparse-{tokens}")
    shutil.copytree(like / "tokenizer", folder / "tokenizer")
    first, manifest.shards = manifest.shards[0], []
    for number, start in enumerate(range(0, tokens, SHARD_TOKENS)):
        count, name = min(SHARD_TOKENS, tokens - start), f"train-{number:05}-000.tokens"
        manifest.shards.append(first.model_copy(update={"file": name, "tokens": count}))
        with (folder / name).open("wb") as file:
            file.truncate(2 * count)
        whole, rest = divmod(2 * count, BLOCK_BYTES)
        (folder / name).with_suffix(".crc").write_bytes(
            block_crcs(bytes(BLOCK_BYTES)) * whole + block_crcs(bytes(rest))
        )
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json())
    return folder


def start(*flags: str) -> tuple[float, float]:
    return measure(*TRAIN, BOUNDED, *flags, f"--run-dir={tempfile.mkdtemp(dir='.')}/run")


def tokens_per_second(shards: Path) -> float:
    dataset = moe.register.problem["tokens"](moe.Experiment(), shards).prepare()
    dataset.train_batch(range(1), LENGTH, 0)
    started, steps, rows = time.perf_counter(), 50, 64
    for step in range(steps):
        dataset.train_batch(range(step * rows, (step + 1) * rows), LENGTH, 0)
    return steps * rows * LENGTH / (time.perf_counter() - started)


def host_share(documents: list[str], size: int, spec: str) -> float:
    """The time for one host's 4 rows of 64, over that for all, in steps after the first."""

    class Cycled(Source):
        def __len__(self) -> int:
            return size

        def __getitem__(self, index: int) -> tuple[None, str]:
            return None, documents[index % len(documents)]

        def fingerprint(self) -> str:
            return str(size)

    class Pages(ExampleProblem):
        inputs = None

        def examples(self, split: str) -> Source:
            return Cycled()

    def seconds(rows: int) -> float:
        config = moe.Experiment({"data.tokenizer": f"hf:{spec}", "train.batch_size": 64})
        (dataset := Pages(config).prepare()).epochs(1, 256)
        started = time.perf_counter()
        for step in range(256):
            dataset.train_batch(range(64 * step, 64 * step + rows), 256, rows)
        return time.perf_counter() - started

    return seconds(4) / seconds(64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="on the Hub")
    from huggingface_hub import hf_hub_download

    spec = hf_hub_download(parser.parse_args().tokenizer, "tokenizer.json")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["MOE_CACHE_DIR"] = f"{scratch}/cache"
        documents = library_documents()
        for kind, times in itertools.product(("parquet", "jsonl.zst"), (1, 10)):
            compare_preparing(write_corpus(Path(f"{times}x {kind}"), kind, documents, times), spec)
        small, large = (sparse_shards(Path("1x parquet.out"), n) for n in (10**7, 10**10))
        start("--problem=tokens", f"--data={small}")  # It compiles.
        for folder in (small, large):
            best = min(start("--problem=tokens", f"--data={folder}") for _ in range(2))
            print(f"a start on {folder.name:22}{shown(*best)}", flush=True)
        for name in ("1x parquet", "10x parquet"):
            raw = "--problem=text_file", f"--data={name}", f"--set=data.tokenizer=hf:{spec}"
            print(
                f"two starts on {name:19}{shown(*start(*raw))}   {shown(*start(*raw))}", flush=True
            )
        for folder in (Path("1x parquet.out"), Path("10x parquet.out"), large):
            print(f"rows from {folder.name:23}{tokens_per_second(folder) / 1e6:6.1f}M tokens/s")
        for size in (10**3, 10**4, 10**8):
            share = host_share(documents, size, spec)
            print(
                f"one host of 16, {size:>11,} examples: 1/{1 / share:.1f} of the time", flush=True
            )


if __name__ == "__main__":
    main()
