import io
import resource
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import PIL.Image
import pytest

import moe_transformer as moe
from moe_transformer.data import Image, Label, Task, Text

pytest.importorskip("array_record", reason="it has no build for this platform")

import tensorflow_datasets as tfds
from moe_transformer_problems import _tfds_builders, _tfds_examples

SIZES = {"train": 40, "test": 5, "unlabelled": 2}
SHAPE = (4, 6, 3)
BODY = {"text": "transformer_moe", "label": "multimodel", "image": "image_transformer"}
CIFAR = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


@pytest.fixture(scope="module", autouse=True)
def offline():
    def refuse(*arguments, **_):
        pytest.fail(f"TFDS reached for the network: {arguments}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(socket, "getaddrinfo", refuse)
        patch.setattr(socket.socket, "connect", refuse)
        yield


def pixels(number, shape=SHAPE):
    return np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8)


def png(image):
    file = io.BytesIO()
    PIL.Image.fromarray(image.squeeze()).save(file, "PNG")
    return file.getvalue()


class LocalPets(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    word = "née"

    def _info(self):
        features = {
            "text": tfds.features.Text(),
            "pair": tfds.features.Translation(["en", "de"]),
            "image": tfds.features.Image(shape=SHAPE),
            "photo": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=["dog", "cat"]),
            "blob": tfds.features.Text(),
            "age": np.int64,
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in SIZES}

    def _generate_examples(self, split):
        for n in range(SIZES[split]):
            record = {"text": f"{self.word} {split} {n}", "blob": b"\xff", "age": n}
            record |= {"pair": {"en": f"cat {n}", "de": f"Käter {n}"}}
            record |= {"image": png(pixels(n)), "photo": png(pixels(n))}
            yield n, record | {"label": -1 if split == "unlabelled" else n % 2}


def build(folder):
    options = tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False)
    builder = LocalPets(data_dir=folder)
    builder.download_and_prepare(file_format="array_record", download_config=options)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build(tmp_path_factory.mktemp("tfds"))


def pets(folder, body="attention_lm_moe", **settings):
    config = moe.Experiment({"model.name": body, "tfds": {"name": "local_pets"} | settings})
    return moe.register.problem["tfds"](config, folder)


def texts(dataset, split):
    return [dataset.tokenizer.decode(targets) for _, targets in dataset.pairs(split, 32)]


def test_text_reaches_the_batches_and_a_tenth_is_held_out(folder):
    dataset = pets(folder).prepare()
    train, validation = texts(dataset, "train"), texts(dataset, "validation")
    assert len(validation) == 4
    assert sorted(train + validation) == sorted(f"née train {n}" for n in range(40))
    batch = dataset.train_batch(range(8), 16, seed=0)
    for targets, weights in zip(batch["targets"], batch["weights"], strict=True):
        assert dataset.tokenizer.decode(targets[weights > 0][:-1]) in train


def test_nested_features_make_pairs(folder):
    dataset = pets(folder, "transformer_moe", inputs="pair/en", targets="pair/de").prepare()
    pairs = [tuple(map(dataset.tokenizer.decode, pair)) for pair in dataset.pairs("test", 32)]
    assert sorted(pairs) == [(f"cat {n}", f"Käter {n}") for n in range(5)]


def test_images_keep_their_pixels_and_their_labels(folder):
    dataset = pets(folder, "multimodel", inputs="image", targets="label").prepare()
    assert dataset.tasks == (Task(Image(SHAPE), Label(("dog", "cat"))),)
    (batch,) = dataset.eval_batches("test", 5, 32)
    found = {x.tobytes(): y for x, y in zip(batch["inputs"], batch["targets"][:, 0], strict=True)}
    assert found == {pixels(n).tobytes(): n % 2 for n in range(5)}


def test_prepared_files_are_read_without_their_builder(folder, tmp_path):
    for file in (folder / "local_pets/1.0.0").iterdir():
        copy = tmp_path / "strays/1.0.0" / file.name.replace("local_pets", "strays")
        copy.parent.mkdir(parents=True, exist_ok=True)
        content = file.read_bytes()
        is_info = file.name == "dataset_info.json"
        copy.write_bytes(content.replace(b"local_pets", b"strays") if is_info else content)
    assert len(texts(pets(tmp_path, name="strays").prepare(), "test")) == 5


def test_splits_can_be_renamed_and_sliced(folder):
    dataset = pets(folder, splits={"train": "train[:7]", "validation": "unlabelled"}).prepare()
    assert len(texts(dataset, "train")) == 7
    assert sorted(texts(dataset, "validation")) == ["née unlabelled 0", "née unlabelled 1"]


def test_a_large_set_gives_up_few_examples_to_validation(folder, monkeypatch):
    monkeypatch.setattr(_tfds_examples, "_LARGE", 30)
    monkeypatch.setattr(_tfds_examples, "_VALIDATION_EXAMPLES", 2)
    dataset = pets(folder).prepare()
    train, validation = texts(dataset, "train"), texts(dataset, "validation")
    assert (len(train), len(validation), len({*train, *validation})) == (38, 2, 40)


def test_a_billion_examples_give_a_batch_after_few_are_read(folder, monkeypatch):
    reads = []

    class Huge:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            reads.append(index)
            assert len(reads) < 1000
            return {"text": b"%d " % index * 20}

    monkeypatch.setattr(LocalPets, "as_data_source", lambda *_, **__: Huge())
    monkeypatch.setattr("moe_transformer.data.examples.dataset.SAMPLE_BYTES", 10_000)
    dataset = pets(folder, splits={"validation": "test"}).prepare()
    assert "1,000,000,000" in dataset.fingerprint()["train"]
    assert dataset.train_batch(range(4), 64, seed=0)["weights"].any()


def test_the_fingerprint_follows_the_content_and_not_the_folder(folder, tmp_path, monkeypatch):
    def fingerprint(folder, **settings):
        return pets(folder, **settings).prepare().fingerprint()

    assert fingerprint(build(tmp_path / "same")) == fingerprint(folder)
    assert fingerprint(folder, targets="pair/en") != fingerprint(folder)
    monkeypatch.setattr(LocalPets, "word", "nay")
    assert fingerprint(build(tmp_path / "other")) != fingerprint(folder)


def test_a_data_set_that_is_prepared_again_is_tokenised_again(tmp_path, monkeypatch):
    monkeypatch.setattr(_tfds_examples, "_FINGERPRINT_EXAMPLES", 1)
    monkeypatch.setattr("moe_transformer.data.examples.dataset._SURVEY_EXAMPLES", 1)
    generate = LocalPets._generate_examples

    def trained_on(mark):
        def marked(self, split):
            records = generate(self, split)
            return ((n, r | {"text": r["text"] + mark * (n == 7)}) for n, r in records)

        monkeypatch.setattr(LocalPets, "_generate_examples", marked)
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        dataset = pets(build(tmp_path / "data"), splits={"validation": "test"}).prepare()
        return dataset.fingerprint(), dataset.train_batch(range(40), 32, 0)["targets"]

    (before, _), (after, targets) = trained_on("?"), trained_on("!")
    assert before == after and ord("!") in targets and ord("?") not in targets


def test_room_is_made_to_keep_every_shard_open(folder):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (250, limits[1]))
    try:
        pets(folder).examples("train")
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 252
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": None}, "needs a data set"),
        ({"name": "local_pest"}, "Did you mean local_pets"),
        ({"name": "local_pets:2.0.0"}, "cannot be loaded at version 2.0.0"),
        ({"targets": "pair/fr"}, "no feature pair/fr. Did you mean pair/"),
        ({"targets": "age"}, "Choose a text, a class label"),
        ({"targets": "photo"}, "image of one size"),
        ({"targets": "blob"}, "the blob of example 1 .* not UTF-8"),
        ({"splits": {"test": "tset"}}, "Its splits are: .*unlabelled"),
    ],
)
def test_a_wrong_setting_is_named(folder, settings, message):
    with pytest.raises(moe.UserError, match=message):
        texts(pets(folder, **settings).prepare(), "test")


def test_hidden_labels_stop_only_their_own_evaluation(folder):
    settings = {"inputs": "text", "targets": "label", "splits": {"test": "unlabelled"}}
    dataset = pets(folder, "multimodel", **settings).prepare()
    dataset.fingerprint()
    with pytest.raises(moe.UserError, match="is -1, which is no class"):
        list(dataset.eval_batches("test", 2, 32))


def test_a_wrong_folder_is_explained(folder, tmp_path):
    with pytest.raises(moe.UserError, match="not a TFDS data folder"):
        pets(folder / "local_pets/1.0.0")
    (tmp_path / "local_pets/1.0.0").mkdir(parents=True)
    with pytest.raises(moe.UserError, match=r"incomplete. Delete it"):
        pets(tmp_path, download=True)


def test_another_format_is_refused(tmp_path):
    info = build(tmp_path) / "local_pets/1.0.0/dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(moe.UserError, match=r"in the tfrecord format.* another folder"):
        pets(tmp_path)


def test_a_damaged_shard_is_explained(tmp_path):
    next(build(tmp_path).rglob("*-train.array_record-*")).write_bytes(b"short")
    with pytest.raises(moe.UserError, match="damaged, delete it"):
        texts(pets(tmp_path).prepare(), "train")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        pytest.param(
            lambda: tfds.core.utils.lazy_imports_utils.tensorflow.io,
            "needs TensorFlow.* pip install",
            marks=pytest.mark.skipif(bool(find_spec("tensorflow")), reason="it is installed"),
        ),
        (lambda: 1 / 0, "could not be prepared .*ZeroDivisionError"),
    ],
)
def test_a_failed_preparation_is_explained_and_can_be_repeated(
    tmp_path, monkeypatch, capsys, step, message
):
    with monkeypatch.context() as patch, pytest.raises(moe.UserError, match=message):
        patch.setattr(LocalPets, "_split_generators", lambda self, dl_manager: step())
        pets(tmp_path, download=True)
    assert len(texts(pets(tmp_path, download=True).prepare(), "test")) == 5
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("c4", "lm1b", "wmt_ende")),
        ("tfds", {"tfds.name": "c4"}),
        ("mnist", {"tfds.download": "false"}),
    ],
)
def test_no_large_download_starts_unasked(tmp_path, name, settings):
    with pytest.raises(moe.UserError, match=r"not prepared .*tfds.download=true"):
        moe.register.problem[name](moe.Experiment(settings), tmp_path).prepare()
    assert not list(tmp_path.iterdir())


def made_up(features):
    def value(key, feature):
        if isinstance(feature, tfds.features.Image):
            return png(pixels(0, feature.shape))
        return 3 if isinstance(feature, tfds.features.ClassLabel) else f"some {key}"

    return {key: value(key, feature) for key, feature in features.items()}


@pytest.mark.parametrize(
    ("name", "inputs", "targets"),
    [
        *((name, None, "some text") for name in ("lm1b", "c4", "tiny_shakespeare")),
        ("wmt_ende", "some en", "some de"),
        ("mnist", pixels(0, (28, 28, 1)), "3"),
        ("fashion_mnist", pixels(0, (28, 28, 1)), "Dress"),
        ("cifar10", pixels(0, (32, 32, 3)), "cat"),
        ("mnist_generation", "3", pixels(0, (28, 28, 1))),
        ("fashion_mnist_generation", "Dress", pixels(0, (28, 28, 1))),
        ("cifar10_generation", "cat", pixels(0, (32, 32, 3))),
    ],
)
def test_a_catalogue_problem_fits_its_true_builder(tmp_path, monkeypatch, name, inputs, targets):
    """Only the download is replaced: the builder's own features write and read the records."""

    def split_generators(self, dl_manager):
        if self.name == "cifar10":  # Its class names come with the download.
            self.info.features["label"].names = CIFAR
        record = made_up(self.info.features)
        return {split: iter([(0, record)]) for split in ("train", "validation")}

    kind = moe.register.problem[name]
    builder = _tfds_builders.find_builder(kind.dataset, tmp_path)
    monkeypatch.setattr(type(builder), "_split_generators", split_generators)
    body = BODY[kind.targets.kind] if kind.inputs else "attention_lm_moe"
    settings = {"model.name": body, "tfds.download": None if kind.is_small else True}
    problem = kind(moe.Experiment(settings), tmp_path)
    tasks = problem.tasks()
    assert not list(tmp_path.iterdir())
    np.testing.assert_equal(problem.examples("train")[0], (inputs, targets))
    dataset = problem.prepare()
    assert dataset.tasks == tasks
    assert dataset.metrics == (("bleu",) if tasks == (Task(Text()),) else ())
    assert dataset.train_batch(range(1), 10, seed=0)["weights"].any()


def test_problems_are_listed_without_importing_tfds():
    code = (
        "import sys, moe_transformer as moe; assert 'c4' in moe.register.problem;"
        "assert 'tensorflow_datasets' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
