import sqlite3
from contextlib import closing

import pytest
import torch
from torch import nn

from stillhouse.models import feature_cache
from stillhouse.models.feature_cache import FeatureCache

IMAGES = torch.arange(40, dtype=torch.uint8).view(40, 1, 1, 1)
FEATURE_COUNT = 2048


def compute_features(images):
    return images.flatten(1).half().repeat(1, FEATURE_COUNT)


def count_cache_misses(path, images=IMAGES, code_fingerprint="code"):
    """Encode `images` through a new cache object, verify the features and return the misses."""
    cache = FeatureCache(path, code_fingerprint)
    features = cache.wrap(compute_features, nn.Identity())(images)
    assert torch.equal(features, compute_features(images))
    return cache.miss_count


@pytest.fixture
def cache_path(tmp_path):
    """A cache that holds the first 10 images."""
    path = tmp_path / "state/features.db"
    count_cache_misses(path, IMAGES[:10])
    return path


def test_only_new_images_are_computed(cache_path):
    miss_count = count_cache_misses(cache_path)

    assert miss_count == 30


def test_changed_code_invalidates_the_entries(cache_path):
    miss_count = count_cache_misses(cache_path, code_fingerprint="changed code")

    assert miss_count == 40


@pytest.mark.parametrize(
    "damaged_value",
    [
        f"x'{'ff' * 2 * FEATURE_COUNT}'",
        "substr(value, 1, 100)",
        "null",
        "cast(x'ff' as text)",
    ],
    ids=["nan", "truncated", "null", "invalid_utf8"],
)
def test_damaged_value_is_recomputed_and_replaced(cache_path, damaged_value, caplog):
    with closing(sqlite3.connect(cache_path)) as connection, connection:
        connection.execute(f"update features set value = {damaged_value} where rowid = 3")

    miss_counts = [count_cache_misses(cache_path, IMAGES[:10]) for _ in range(2)]

    assert miss_counts == [1, 0]
    assert "1 damaged" in caplog.text


def test_corrupt_file_is_rebuilt(cache_path):
    cache_path.write_bytes(b"not a database" * 100)

    miss_counts = [count_cache_misses(cache_path) for _ in range(2)]

    assert miss_counts == [40, 0]


def test_lock_timeout_keeps_the_entries(cache_path, monkeypatch, caplog):
    monkeypatch.setattr(feature_cache, "LOCK_TIMEOUT_SECONDS", 0.01)

    with closing(sqlite3.connect(cache_path)) as lock_holder:
        lock_holder.execute("begin exclusive")
        misses_while_locked = count_cache_misses(cache_path)
    misses_after_unlock = count_cache_misses(cache_path)

    assert (misses_while_locked, misses_after_unlock) == (40, 30)
    assert caplog.text.count("database is locked") == 1


def test_full_disk_keeps_the_entries(cache_path, monkeypatch, caplog):
    connect = sqlite3.connect

    def connect_without_free_space(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.execute("pragma max_page_count = 1")  # clamped to the current size
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_without_free_space)
        misses_while_full = count_cache_misses(cache_path)
    misses_afterwards = count_cache_misses(cache_path)

    assert (misses_while_full, misses_afterwards) == (30, 30)
    assert "disk is full" in caplog.text


def test_file_without_checksums_is_replaced_and_its_space_freed(tmp_path):
    path = tmp_path / "features.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("create table features (key blob primary key, value blob)")
        connection.execute("insert into features values (x'00', zeroblob(1000000))")

    miss_counts = [count_cache_misses(path, IMAGES[:1]) for _ in range(2)]

    assert miss_counts == [1, 0]
    assert path.stat().st_size < 50_000


def test_least_recently_used_entries_are_evicted(cache_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", cache_path.stat().st_size)
    count_cache_misses(cache_path, IMAGES[:5])

    count_cache_misses(cache_path, IMAGES[10:12])

    assert count_cache_misses(cache_path, IMAGES[:5]) == 0
    assert count_cache_misses(cache_path, IMAGES[5:10]) == 4
