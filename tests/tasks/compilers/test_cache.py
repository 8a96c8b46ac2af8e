import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.compilers.jobs import Compiled
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.host import scratch_folder
from warptune.tasks.core.values import digest

KEYS = [digest(str(n), size=16) for n in range(40)]


def entry(folder, key):
    return folder / key[:2] / key


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("??/*"))


def test_binaries_and_refusals_come_back(tmp_path):
    answers = [Compiled(b"\0binary"), Compiled(None, "error: é")]
    for key, answer in zip(KEYS, answers, strict=False):
        BinaryCache(tmp_path).put(key, answer)
    assert [BinaryCache(tmp_path).get(key) for key in KEYS[:3]] == [*answers, None]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(tmp_path, damage):
    cache, path = BinaryCache(tmp_path), entry(tmp_path, KEYS[0])
    cache.put(KEYS[0], Compiled(b"binary"))
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get(KEYS[0]) is None
    cache.put(KEYS[0], Compiled(b"binary"))
    assert cache.get(KEYS[0]) == Compiled(b"binary")


def test_the_cap_drops_the_least_recently_used_and_nothing_foreign(tmp_path):
    cache, foreign = BinaryCache(tmp_path, 10_000), tmp_path / "ab" / "notes.txt"
    foreign.parent.mkdir()
    foreign.touch()
    for age, key in enumerate(KEYS):
        cache.put(key, Compiled(bytes(1000)))
        os.utime(entry(tmp_path, key), (age, age))
        assert cache.get(KEYS[0])
        assert stored_bytes(tmp_path) <= 10_000
    assert cache.get(KEYS[-1]) and not cache.get(KEYS[1]) and foreign.exists()


def test_concurrent_writers_never_show_a_wrong_entry(tmp_path):
    def run(_):
        cache, seen = BinaryCache(tmp_path, 100_000), []
        for key in KEYS * 2:
            cache.put(key, Compiled(key.encode() * 200))
            seen.append(cache.get(key) and cache.get(key) in (None, Compiled(key.encode() * 200)))
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = [one for own in pool.map(run, range(4)) for one in own]
    assert True in seen and False not in seen
    assert stored_bytes(tmp_path) <= 140_000  # each may be a tenth ahead of its last look
    assert not list(tmp_path.glob("??/*.part"))


def test_an_unwritable_cache_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    cache = BinaryCache(tmp_path / "file" / "cache")
    cache.put(KEYS[0], Compiled(b"binary"))
    assert cache.write_error and cache.get(KEYS[0]) is None


def test_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WARPTUNE_CACHE_DIR", "~/binaries")
    monkeypatch.setenv("WARPTUNE_CACHE_SIZE", "1.5 kB")
    cache = BinaryCache.from_environment()
    for key in KEYS[:2]:
        cache.put(key, Compiled(bytes(1000)))
    assert 1000 < stored_bytes(tmp_path / "binaries") < 1500
    for size in ("lots", "-1", "9" * 400):
        monkeypatch.setenv("WARPTUNE_CACHE_SIZE", size)
        with pytest.raises(OptionError, match="such as 500MB"):
            BinaryCache.from_environment()


def test_scratch_folders_go_when_their_owner_has(tmp_path):
    orphan = tmp_path / "warptune-12345678"
    orphan.mkdir()
    (orphan / "owner.lock").touch()
    with scratch_folder(str(tmp_path)) as live:
        for folder in (orphan, live):
            os.utime(folder / "owner.lock", (0, 0))
        with scratch_folder(str(tmp_path)):
            assert live.exists() and not orphan.exists()
    assert list(tmp_path.iterdir()) == []
