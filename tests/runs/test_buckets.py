"""gs:// run directories, on a local folder that refuses what a bucket cannot do."""

import json
import os
import socket
from pathlib import Path

import pytest
from etils import epath
from etils.epath import backend, gpath
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.path import gcs_utils
from upath.implementations.cloud import GCSPath

import moe_transformer as moe
from moe_transformer.cli import main
from moe_transformer.runs import metrics, read_metrics
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.storage.paths import run_path
from tests.runs.test_faults import flip_a_bit
from tests.tiny import curve, tiny

RUN = "gs://bucket/run"


class Bucket:
    """A back end of `etils.epath`."""

    def __init__(self, root):
        self.root = str(root)

    def local(self, path):
        return f"{self.root}/{os.fspath(path).removeprefix('gs://')}"

    def open(self, path, mode):
        assert "a" not in mode, "a bucket cannot append"
        if "w" in mode:
            Path(self.local(path)).parent.mkdir(parents=True, exist_ok=True)
        return backend.os_backend.open(self.local(path), mode)

    def glob(self, pattern):
        paths = backend.os_backend.glob(self.local(pattern))
        return [path.replace(f"{self.root}/", "gs://") for path in paths]

    def __getattr__(self, name):
        assert name not in ("rename", "replace"), "a bucket cannot rename"
        method = getattr(backend.os_backend, name)
        return lambda path, **options: method(self.local(path), **options)


class BucketFiles(DirFileSystem):
    """The same folder for fsspec."""

    protocol = "gs"

    def __init__(self, root):
        super().__init__(root, LocalFileSystem(auto_mkdir=True))

    def _open(self, path, mode="rb", **options):
        assert "a" not in mode, "a bucket cannot append"
        return super()._open(path, mode, **options)

    def mv(self, *_, **options):
        pytest.fail("a bucket cannot rename")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where RUN really is. Our paths, Orbax's, TensorStore and Orbax's own client all lead here."""
    bucket, files = Bucket(tmp_path), BucketFiles(str(tmp_path))
    monkeypatch.setattr(GCSPath, "fs", files)

    def refuse(*arguments):
        pytest.fail("a test reached for the network")

    def store(path):
        return {"driver": "file", "path": bucket.local(path)}

    def write_json(path, text, exclusive=False):
        epath.Path(path).write_text(text)

    monkeypatch.setattr(socket.socket, "connect", refuse)
    for client in ("_get_storage_client", "_get_storage_control_client"):
        monkeypatch.setattr(gcs_utils, client, refuse)
    monkeypatch.setenv("TENSORSTORE_GCS_BACKEND", "no_such_driver")
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, "gs", bucket)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", store)
    monkeypatch.setattr(gcs_utils, "write_json", write_json)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield Path(bucket.local(RUN))
    assert not list(Path().iterdir()), "a gs:// path was taken for a local one"


def test_a_run_in_a_bucket_resumes_past_an_uncommitted_save(folder, trained, corpus, capsys):
    moe.train(tiny(), RUN, problem="text_file", data=corpus, mesh="data=1", steps=40)
    (folder / "checkpoints/40/commit_success.txt").unlink()
    assert saved_steps(run_path(RUN)) == [20]
    for command in (["train"], ["eval", "--json"]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*command, "--run-dir", RUN, "--mesh=data=1"])
    assert saved_steps(run_path(RUN)) == [20, 40, 60]
    assert curve(RUN) == curve(trained.directory)
    assert json.loads(capsys.readouterr().out)["loss"] == curve(RUN)[-1]["eval/loss"]


def test_metrics_are_uploaded_on_a_timer_and_not_for_each_row(folder, monkeypatch):
    log = metrics.MetricsLog(run_path(RUN), 0)
    log.write({"step": 1})
    assert not list(read_metrics(RUN))
    monkeypatch.setattr(metrics, "UPLOAD_SECONDS", -1)
    log.write({"step": 2})
    assert list(read_metrics(RUN)) == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize(
    ("path", "message"),
    [(Path(RUN), "lost a slash"), ("gs://", "gs://BUCKET/FOLDER"), ("s3://b/r", "a local folder")],
)
def test_a_mangled_or_foreign_url_is_refused(path, message):
    with pytest.raises(moe.UserError, match=message):
        run_path(path)


def test_a_damaged_checkpoint_in_a_bucket_gives_way_to_the_one_before(folder, trained, corpus):
    moe.train(tiny(), RUN, problem="text_file", data=corpus, mesh="data=1", steps=40)
    flip_a_bit(folder / "checkpoints/40/optimizer")
    moe.train(tiny(), RUN, mesh="data=1")
    assert curve(RUN) == curve(trained.directory)
    assert list(folder.glob("damaged/after_20_*/checkpoints/40/optimizer"))
