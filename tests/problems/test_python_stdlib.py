import pytest

from moe_transformer import Experiment, UserError, register


def problem(path=None):
    return register.problem["python_stdlib"](Experiment(), path)


def test_there_are_megabytes_of_source_and_a_small_validation_split():
    dataset = problem().prepare()
    train, validation = dataset.counts("train", 8).bytes, dataset.counts("validation", 8).bytes
    assert 6e6 < train < 14e6
    assert 0.01 < validation / train < 0.05


def test_files_are_split_by_name_and_tests_are_left_out(tmp_path, monkeypatch):
    names = ["os.py", "json/tool.py", "m81.py"]
    for name in [*names, "test/a.py", "site-packages/b.py", "_sysconfigdata_x.py", "c.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    data = problem()
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    assert ["".join(d) for d in data.documents("train")] == ["json/tool.py", "os.py"]
    assert ["".join(d) for d in data.documents("validation")] == names[2:]


def test_data_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"takes no --data.*--problem text_file"):
        problem(tmp_path).prepare()
