"""Writes small data folders, and reads a problem's examples."""

import gzip

from moe_transformer import Experiment, register


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content.encode() if isinstance(content, str) else content
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder


def examples(name, path, config=None):
    problem = register.problem[name](Experiment(config), path)
    return {split: list(problem.examples(split)) for split in problem.splits()}
