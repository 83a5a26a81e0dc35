"""Makes the corpus of docs/results.md: the C files of four of Linux's folders, split by file.

Usage: python scripts/linux_corpus.py linux-source-6.1.tar.xz OUT
That archive is in Debian's package linux-source-6.1, under /usr/src.
"""

import json
import re
import sys
import tarfile
import zlib
from pathlib import Path

WANTED = re.compile(r"[^/]+/((fs|kernel|mm|net)/.*\.c)")
LARGEST = 100_000
"""Bytes. Larger files are often generated tables, and one would fill much of a held-out split."""


def main(archive: str, out: Path) -> None:
    files = {}
    with tarfile.open(archive, "r|xz") as members:
        for member in members:
            name = WANTED.fullmatch(member.name)
            if (
                name
                and member.size <= LARGEST
                and (file := member.isfile() and members.extractfile(member))
            ):
                files[name[1]] = file.read().decode(errors="replace")
    rows: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    for path in sorted(files, key=lambda path: (zlib.crc32(path.encode()), path)):
        split = {0: "validation", 1: "test"}.get(zlib.crc32(path.encode()) % 128, "train")
        rows[split].append(json.dumps({"text": files[path]}) + "\n")
    out.mkdir(parents=True, exist_ok=True)
    for split, lines in rows.items():
        (out / f"{split}.jsonl").write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
