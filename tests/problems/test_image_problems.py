import io
import struct

import numpy as np
import PIL.Image
import pytest

from moe_transformer import Experiment, UserError, register
from moe_transformer.data import Image, Label, Task
from tests.problems.files import examples, write


def png(value, size=(3, 2)):
    data = io.BytesIO()
    PIL.Image.new("L" if isinstance(value, int) else "RGB", size, value).save(data, "PNG")
    return data.getvalue()


def idx(values):
    array = np.array(values, np.uint8)
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + bytes(array)


def idx_images(*values):
    return idx([np.full((2, 3), value) for value in values])


def read(folder, files, config=None):
    splits = examples("image_classification", write(folder, files), config)
    return {split: [(x[0, 0, 0], y) for x, y in some] for split, some in splits.items()}


def task(name, folder, files, config=None):
    return register.problem[name](Experiment(config), write(folder, files)).tasks()[0]


LABELLED = {"images-idx3-ubyte": idx_images(1, 2), "labels-idx1-ubyte": idx([7, 8])}
FOLDERS = {"a/1.png": png(1), "b/1.png": png(2)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"cat/test_1.PNG": png(1), "train/2.png": png(2), "cat/.DS_Store": "x"},
            {"train": [(1, "cat"), (2, "train")]},
        ),
        (
            {"train/a/x/1.png": png(1), "train/e\u0301/1.png": png(2), "val/é/1.png": png(3)},
            {"train": [(1, "a"), (2, "é")], "validation": [(3, "é")]},
        ),
        (
            {
                "train-images-part10-idx3-ubyte.gz": idx_images(3),
                "train-images-part2-idx3-ubyte": idx_images(1, 2),
                "train-labels-idx1-ubyte.gz": idx([7, 8, 9]),
                "t10k-images.idx3-ubyte": idx_images(4),
                "t10k-images.idx3-ubyte.gz": idx_images(4),
                "t10k-labels.idx1-ubyte": idx([7]),
            },
            {"train": [(1, "7"), (2, "8"), (3, "9")], "test": [(4, "7")]},
        ),
    ],
)
def test_images_get_their_split_and_class(tmp_path, files, expected):
    assert read(tmp_path, files) == expected


@pytest.mark.parametrize(
    ("files", "size", "shape"),
    [
        (FOLDERS, (), (2, 3, 1)),
        (FOLDERS | {"b/2.png": png((1, 2, 3))}, (), (2, 3, 3)),
        (FOLDERS | {"b/2.png": png((1, 2, 3), (9, 9))}, "4", (4, 4, 3)),
        (FOLDERS | {"b/2.png": png((1, 2, 3))}, "4,5,1", (4, 5, 1)),
        (LABELLED, (), (2, 3, 1)),
        (LABELLED, "4,4,3", (4, 4, 3)),
    ],
)
def test_all_images_get_one_shape(tmp_path, files, size, shape):
    found = task("image_classification", tmp_path, files, {"images.size": size})
    assert found.inputs == Image(shape)


@pytest.mark.parametrize(
    ("files", "conditional", "inputs"),
    [
        (FOLDERS, None, Label(("a", "b"))),
        (LABELLED, None, Label(("7", "8"))),
        (FOLDERS, False, None),
        ({"1.png": png(1), "2.png": png(2)}, None, None),
        ({"train/all/1.png": png(1), "test/2.png": png(2)}, None, None),
        ({"a.idx": idx_images(1, 2)}, None, None),
    ],
)
def test_generation_is_from_the_class_where_there_are_classes(tmp_path, files, conditional, inputs):
    found = task("image_generation", tmp_path, files, {"images.conditional": conditional})
    assert found == Task(inputs, Image((2, 3, 1)))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/1.heic": "x"}, "no image or IDX files. It has: a/1.heic"),
        (FOLDERS | {"b/2.png": png(1, (4, 5))}, "b/2.png is 5 high by 4 wide.*images.size"),
        (FOLDERS | {"b/2.png": ""}, "b/2.png is empty"),
        (FOLDERS | {"loose.png": png(1)}, "loose.png has no class"),
        ({f"all/{name}": data for name, data in FOLDERS.items()}, 'has the class "all"'),
        (FOLDERS | {"train/a/1.png": png(1)}, "a/1.png names no split"),
        (FOLDERS | LABELLED, "both IDX and image files"),
        ({"a.idx": idx_images(1)}, "a.idx has no class"),
        ({"a.idx": idx([1])}, "a.idx holds labels"),
        (LABELLED | {"labels-idx1-ubyte": idx([7])}, "2 images in .* and 1 labels in"),
        (LABELLED | {"other-idx3-ubyte": idx_images(1)}, "not parts of one file"),
        (LABELLED | {"images-idx3-ubyte": idx_images(1, 2)[:-1]}, "ubyte is truncated"),
        (LABELLED | {"labels-idx1-ubyte": idx([7, 8]) + b"x"}, "goes on after the 2 records"),
        ({"a.idx": "<html>"}, "a.idx is not IDX"),
        ({"a.idx": b"\0\0\x08\x03" + b"\xff" * 12}, "at most 67,108,864 bytes"),
    ],
)
def test_bad_data_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files)


def test_a_size_must_be_a_shape():
    with pytest.raises(UserError, match=r"images\.size.*1 or 3 channels"):
        Experiment({"images.size": "8,8,4"})
