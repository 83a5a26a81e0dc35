"""The examples of docs/extending.md, run from an installed wheel, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from moe_transformer import Section, UserError, load_user_dir, register
from moe_transformer.models import abstract_model
from moe_transformer.routing import TopK
from tests.tiny import tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_wheel_trains_and_decodes_the_documented_plug_ins(tmp_path, corpus):
    source, site, mine = tmp_path / "source", tmp_path / "site", tmp_path / "mine"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "quickstart"))
    build = "import setuptools.build_meta as b; b.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert all(path.name.startswith("moe_transformer") for path in site.iterdir())
    for file in (ROOT / "moe_transformer").rglob("*.py"):
        assert (site / file.relative_to(ROOT)).exists()

    mine.mkdir()
    pages = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("extending", "routing"))
    examples = re.findall(r"```python\n(.*?)```", pages, re.S)
    for i, example in enumerate(examples):
        (mine / f"example_{i}.py").write_text(example)

    def moe(*arguments):
        command = [sys.executable, "-m", "moe_transformer", *arguments, "--run-dir=run"]
        environment = os.environ | {"PYTHONPATH": str(site), "JAX_NUM_CPU_DEVICES": "1"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    arguments = ["--hparams=my_model", "--problem=text_file", f"--data={corpus}", "--steps=3"]
    trained = moe("train", "--user-dir=mine", *arguments)
    assert trained.returncode == 0, trained.stderr
    assert json.loads((tmp_path / "run/config.json").read_text())["history"][0]["commit"] is None
    decoded = moe("decode", "--user-dir=mine", "--prompt=the", "--json")
    assert json.loads(decoded.stdout)["prompt"] == "the"
    forgotten = moe("decode", "--prompt=the")
    assert forgotten.returncode == 2 and "--user-dir" in forgotten.stderr


def test_a_broken_plug_in_is_named_with_its_line(tmp_path):
    (tmp_path / "broken.py").write_text("x = 1\nx.y\n")
    with pytest.raises(UserError, match=r"broken\.py, line 2: AttributeError"):
        load_user_dir(tmp_path)


def test_two_plug_ins_cannot_take_one_name(monkeypatch):
    monkeypatch.setattr(register.layer, "plug_ins", {})
    register.layer("mine")(type("Mine", (), {}))
    with pytest.raises(UserError, match="registered twice"):
        register.layer("mine")(type("Other", (), {}))


def test_a_plug_in_may_take_the_name_of_a_built_in(monkeypatch):
    built_in = register.router["relu"]
    for registry in (register.router, register.section):
        monkeypatch.setattr(registry, "plug_ins", dict(registry.plug_ins))
    mine = register.router("relu")(type("Mine", (TopK,), {}))
    register.section("lora")(type("Mine", (Section,), {"__module__": __name__}))
    assert register.router.built_ins["relu"] is built_in
    assert type(abstract_model(tiny({"moe.router": "relu"}), 11).decoder.moe_0.router) is mine
