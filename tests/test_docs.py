import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest
import typer

from moe_transformer import hparams
from moe_transformer.cli import _app
from moe_transformer.core.config import parse_assignments
from scripts import document_api, document_settings

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("[A-Z]*.md")), *sorted(ROOT.glob("docs/*.md"))]


def test_the_page_of_settings_is_current_and_describes_each():
    lines = list(document_settings.lines())
    assert document_settings.PAGE.read_text("utf-8").splitlines() == lines
    assert not [line for line in lines if line.endswith("|  |")]


def test_the_api_reference_is_current():
    assert document_api.PAGE.read_text("utf-8") == document_api.page()


def test_the_contents_list_every_page():
    listed = re.findall(r"\]\((\w+\.md)\)", (ROOT / "docs/README.md").read_text("utf-8"))
    assert {*listed, "README.md"} == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_flags_and_sets_exist(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        assert not anchor or anchor in slugs, anchor
    commands = typer.main.get_command(_app).commands
    for name, rest in re.findall(r"^moe ([a-z-]+) (.*)", text.replace("\\\n", " "), re.M):
        flags = {
            flag for option in commands[name].params for flag in option.opts + option.secondary_opts
        }
        assert set(re.findall(r"(?<!\w)--[a-z-]+", rest.partition(" #")[0])) <= flags, rest
        if (chosen := re.search(r"--hparams (\w\w+)(?!\S)", rest)) and "--user-dir" not in rest:
            words = shlex.split(rest, comments=True)
            changes = [words[i + 1] for i, word in enumerate(words) if word == "--set"]
            hparams(chosen[1]).override(parse_assignments(changes))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_notebook_has_no_outputs_and_runs(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    monkeypatch.setenv("MOE_NOTEBOOK_SMALL", "1")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert notebook.cells[-1].execution_count
