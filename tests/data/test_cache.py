import itertools
import shutil

import numpy as np
import pytest

from moe_transformer.data.cache import CachedCounts, CachedShard
from moe_transformer.data.shards.files import TokenFile

NUMBERS = np.arange(100_000, dtype="<i4")
RECORDS = np.array_split(NUMBERS, 5000)


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """Opens one entry, and counts in `builds` how often it is made."""
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "cache"))

    def build():
        opened.builds += 1
        return RECORDS

    def opened():
        return CachedShard("numbers", (), build, "<i4")

    opened.builds = 0
    return opened


@pytest.mark.parametrize(
    ("suffix", "place"), [(".tokens", 200_000), (".crc", 96), (".ends", 20_000), (".ends.crc", 8)]
)
def test_damage_is_rebuilt_when_it_is_reached_and_not_before(entry, suffix, place):
    with entry().path.with_suffix(suffix).open("r+b") as file:
        file.seek(place)
        file.write(bytes(4))
    shard = entry()
    assert shard.records(0, 1)[0].tolist() == list(range(20)) and entry.builds == 1
    np.testing.assert_array_equal(shard.records(2500, 2), RECORDS[2500:2502])
    np.testing.assert_array_equal(shard.read(0, shard.tokens), NUMBERS)
    assert entry.builds == 2


@pytest.mark.parametrize(
    ("suffix", "size"),
    list(itertools.product([".tokens", ".crc", ".ends", ".ends.crc"], [None, 8])),
)
def test_an_entry_with_a_missing_or_short_file_is_rebuilt_at_once(entry, suffix, size):
    file = entry().path.with_suffix(suffix)
    file.write_bytes(file.read_bytes()[:-size]) if size else file.unlink()
    assert (len(shard := entry()), shard.tokens, entry.builds) == (5000, 100_000, 2)


def test_an_entry_is_a_shard_as_prepare_writes_them(entry):
    file = TokenFile(entry().path, "<i4", len(NUMBERS), sha256="checked by its CRCs")
    np.testing.assert_array_equal(file.read(3000, 9000), NUMBERS[3000:9000])


def test_an_open_entry_outlives_the_cache(entry, tmp_path):
    shard = entry()
    shutil.rmtree(tmp_path / "cache")
    assert shard.read(99_999, 100_000).tolist() == [99_999] and entry.builds == 1


def test_a_damaged_count_is_not_known(entry, tmp_path):
    counts = CachedCounts("counts", ())
    assert counts.get(2) is None
    counts.put(2, 7)
    assert [counts.get(index) for index in range(4)] == [None, None, 7, None]
    (file,) = tmp_path.rglob("*.counts")
    file.write_bytes(file.read_bytes().replace(b"\7\0\0\0", b"\6\0\0\0"))
    assert counts.get(2) is None
