"""Writes docs/settings_reference.md from the config classes. A test holds the two together."""

import json
from collections.abc import Iterator
from pathlib import Path

from moe_transformer import register

PAGE = Path(__file__).parents[1] / "docs" / "settings_reference.md"


def lines() -> Iterator[str]:
    yield "# Every setting"
    yield ""
    yield "`python scripts/document_settings.py` writes this page from the config classes."
    yield "[settings.md](settings.md) says how to change a value."
    first = ["model", "moe", "attention", "ffn", "data", "train"]
    for name in [*first, *(name for name in register.section if name not in first)]:
        section = register.section[name]
        if not section.__module__.startswith("moe_transformer"):
            continue
        yield from ("", f"## {name}", "", "| Setting | Default | Meaning |", "| --- | --- | --- |")
        for field, default in section().model_dump(mode="json").items():
            meaning = " ".join((section.model_fields[field].description or "").split())
            cells = f"`{name}.{field}`", f"`{json.dumps(default)}`", meaning
            yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text("\n".join(lines()) + "\n", "utf-8")
