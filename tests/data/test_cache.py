import numpy as np
import pytest

from moe_transformer.data.cache import Cached

NUMBERS = np.arange(100_000, dtype="<i4")


@pytest.mark.parametrize("index", [slice(49_000, 52_000), np.array([[3, 50_001]])])
@pytest.mark.parametrize("place", ["data", "checksums"])
def test_damage_is_rebuilt_when_it_is_reached_and_not_before(tmp_path, monkeypatch, index, place):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    builds = []

    def build():
        builds.append(1)
        return (part.tobytes() for part in np.array_split(NUMBERS, 7))

    Cached("numbers", (), build, "<i4")
    (path,) = (path for path in tmp_path.iterdir() if not path.suffix)
    with path.open("r+b") as file:
        file.seek(200_000 if place == "data" else NUMBERS.nbytes + 12)
        file.write(bytes(4096 if place == "data" else 4))
    entry = Cached("numbers", (), build, "<i4")
    assert entry[:9].tolist() == list(range(9)) and len(builds) == 1
    np.testing.assert_array_equal(entry[index], NUMBERS[index])
    np.testing.assert_array_equal(entry[:], NUMBERS)
    assert len(builds) == 2
