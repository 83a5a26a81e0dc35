"""`moe prepare` into a folder that has shards gives what an empty one would, or refuses."""

import json
import os
import shutil

import pytest

import moe_transformer as moe
from moe_transformer import Experiment, UserError, register
from moe_transformer.data import TextProblem
from moe_transformer.data.preparing import groups as shard_writing
from moe_transformer.data.text import corpus, encoding
from moe_transformer.data.tokenizers.hugging_face import HuggingFaceTokenizer
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer
from tests.data.plug_ins import chars, install
from tests.problems.files import write


def rows(word, count=6):
    lines = (json.dumps({"text": f"{word} {n} " * 3, "title": "t"}) for n in range(count))
    return "\n".join(lines) + "\n"


def files_of(out):
    """All but the records of progress."""
    files = (*out.glob("[!.]*.*"), *out.glob("tokenizer/*"))
    return {file.relative_to(out): file.read_bytes() for file in files}


class Project:
    """What decides the shards. Each method with a verb for a name is one edit."""

    def __init__(self, folder):
        self.folder, self.problem, self.settings, self.suffix = folder, "text_file", {}, ""
        self.data = write(folder / "raw", {"a.jsonl": rows("cat"), "b.jsonl": rows("dog")})
        project = self

        class Lines(TextProblem):
            def splits(self):
                return ["train"]

            def documents(self, split):
                lines = (self.path / "a.jsonl").read_text().splitlines()
                return [line + project.suffix for line in lines]

        register.problem.plug_ins["lines"] = Lines

    def prepare(self, out="out", **options):
        options |= {"problem": self.problem, "config": Experiment(self.settings), "workers": 1}
        return moe.prepare(self.data, self.folder / out, **options)

    def edit_text(self):
        """To the same size and date."""
        before = (file := self.data / "a.jsonl").stat()
        file.write_text(rows("cow"))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def append_text(self):
        write(self.data, {"a.jsonl": rows("cat", 7)})

    def cut_text(self):
        write(self.data, {"a.jsonl": rows("cat", 5)})

    def remove_a_file(self):
        (self.data / "a.jsonl").unlink()

    def give_other_data(self):
        self.data = shutil.copytree(self.data, self.folder / "other")
        self.edit_text()

    def read_another_field(self):
        self.settings["data.text_key"] = "title"

    def edit_the_problem(self):
        self.suffix = "!"

    def edit_the_tokenizer(self):
        install(chars(lambda text: text.replace("cat 1", "cat one")))  # No probe has this text.

    def retrain_the_tokenizer(self, vocab_size=262):
        model = HuggingFaceTokenizer.train([rows("cat")], vocab_size)
        write(self.folder / "published", json.loads(model)["files"])
        self.settings["data.tokenizer"] = f"hf:{self.folder / 'published'}"

    def resize_the_vocabulary(self):
        self.settings["data.vocab_size"] = 259


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writing, "SHARD_TOKENS", 30)
    monkeypatch.setattr(encoding, "_JOB_CHARACTERS", 16)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for registry in (register.problem, register.tokenizer):
        assert "chars" not in registry
        monkeypatch.setattr(registry, "plug_ins", dict(registry.plug_ins))
    install(chars())
    return Project(tmp_path)


@pytest.fixture
def work(monkeypatch):
    """Counts the passes over a group's text, and the characters that are tokenised."""
    counts = {"read": 0, "tokenised": 0}
    blocks, encode = corpus.Corpus.blocks, ByteTokenizer.encode

    def counted_blocks(self):
        counts["read"] += 1
        return blocks(self)

    def counted_encode(self, text):
        counts["tokenised"] += len(text)
        return encode(self, text)

    monkeypatch.setattr(corpus.Corpus, "blocks", counted_blocks)
    monkeypatch.setattr(ByteTokenizer, "encode", counted_encode)
    return counts


def kill_after_a_shard(project, monkeypatch):
    store = shard_writing.GroupWriter._store

    def dies(*arguments):
        store(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shard_writing.GroupWriter, "_store", dies)
        project.prepare()


LEARNED = {"data.tokenizer": "huggingface", "data.vocab_size": 262}


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize(
    ("edit", "problem", "settings"),
    [
        ("edit_text", "text_file", {}),
        ("edit_text", "text_file", LEARNED),
        ("edit_text", "lines", {}),
        ("remove_a_file", "text_file", {}),
        ("give_other_data", "text_file", {}),
        ("give_other_data", "lines", {}),
        ("read_another_field", "text_file", {}),
        ("edit_the_problem", "lines", {}),
        ("edit_the_tokenizer", "text_file", {"data.tokenizer": "chars"}),
        ("retrain_the_tokenizer", "text_file", {}),
        ("resize_the_vocabulary", "text_file", LEARNED),
    ],
)
def test_a_change_is_refused_and_nothing_is_lost(
    project, monkeypatch, edit, problem, settings, is_finished
):
    project.problem, project.settings = problem, dict(settings)
    if edit == "retrain_the_tokenizer":
        project.retrain_the_tokenizer(258)
    project.prepare() if is_finished else kill_after_a_shard(project, monkeypatch)
    before = files_of(project.folder / "out")
    getattr(project, edit)()
    with pytest.raises(UserError, match="Use a new --out"):
        project.prepare()
    assert files_of(project.folder / "out") == before


@pytest.mark.parametrize("edit", ["append_text", "cut_text"])
def test_text_beyond_the_shards_may_change_until_they_are_finished(project, monkeypatch, edit):
    kill_after_a_shard(project, monkeypatch)
    project.prepare("finished")
    getattr(project, edit)()
    assert project.prepare() == project.prepare("empty")
    assert files_of(project.folder / "out") == files_of(project.folder / "empty")
    with pytest.raises(UserError, match="now gives other tokens"):
        project.prepare("finished")


def test_the_last_task_checks_what_the_others_wrote(project):
    assert project.prepare(shard="0/2") is None
    project.edit_text()
    with pytest.raises(UserError, match=r"a\.jsonl now gives other tokens .*train-00000-\*"):
        project.prepare(shard="1/2")
    assert not (project.folder / "out/manifest.json").exists()
    for file in project.folder.glob("out/train-00000-*"):
        file.unlink()
    assert project.prepare() == project.prepare("empty")


def test_a_file_that_changes_during_the_work_gives_no_manifest(project, monkeypatch):
    write_group = shard_writing.GroupWriter.write
    monkeypatch.setattr(
        shard_writing.GroupWriter, "write", lambda *a: (write_group(*a), project.edit_text())
    )
    with pytest.raises(UserError, match="now gives other tokens"):
        project.prepare()


def test_the_same_input_costs_nothing_and_a_copy_one_reading(project, work):
    manifest = project.prepare()
    work.update(read=0, tokenised=0)
    assert project.prepare() == manifest and work == {"read": 0, "tokenised": 0}
    project.data = shutil.copytree(project.data, project.folder / "copy")
    for _ in range(2):
        assert project.prepare() == manifest and work == {"read": 2, "tokenised": 0}


def test_a_learned_vocabulary_is_not_learned_again_on_a_host_with_no_cache(
    project, work, monkeypatch
):
    project.settings = LEARNED
    manifest = project.prepare()
    monkeypatch.setenv("MOE_CACHE_DIR", str(project.folder / "empty"))
    work.update(read=0)
    assert project.prepare() == manifest and not work["read"]


def test_shards_of_another_version_of_our_code_are_checked_by_their_ids(project, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(shard_writing, "CODE_VERSION", "older")
        manifest = project.prepare("same")
        older.setattr(ByteTokenizer, "encode", chars(str.upper).encode)
        project.prepare("other")
    assert project.prepare("same") == manifest
    with pytest.raises(UserError, match="now gives other tokens"):
        project.prepare("other")


def test_shards_of_a_plug_in_tokenizer_are_not_read_under_other_code(project):
    project.settings = {"data.tokenizer": "chars"}
    project.prepare()
    write(project.folder, {"blend.yaml": "a: {problem: tokens, data: out}"})
    install(chars(str.upper))
    for problem, data in (("tokens", "out"), ("blend", "blend.yaml")):
        with pytest.raises(UserError, match="chars gives other ids"):
            register.problem[problem](Experiment(), project.folder / data).prepare()
