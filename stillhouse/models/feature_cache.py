"""A persistent LRU cache of a frozen backbone's features, keyed by the hash of its input.

It uses SQLite directly, so that a batch of images costs one transaction and a GPU host needs no
further package. The cache never changes an output: whatever it cannot supply is recomputed.
"""

import hashlib
import logging
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from stillhouse.utils.hashing import compute_cache_key

logger = logging.getLogger(__name__)

MAX_CACHE_BYTES = 2 * 2**30
LOCK_TIMEOUT_SECONDS = 60.0
SCHEMA_VERSION = 2  # version 1 had no checksums and did not set user_version

# Access times have their own table, so that a cache hit does not rewrite the value's row.
# Small pages waste little space after a row of a few kilobytes.
_SCHEMA = f"""
    pragma page_size = 1024;
    begin immediate;
    create table if not exists features (key blob primary key, checksum integer, value blob);
    create table if not exists accesses (key blob primary key, time real) without rowid;
    pragma user_version = {SCHEMA_VERSION};
    commit;
"""
# The statements here are fixed, so SQLITE_ERROR ("no such column") means a damaged schema.
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class FeatureCache:
    """Float16 feature vectors in the SQLite file `path`, which processes may share.

    Attributes:
        code_fingerprint: Hash of the code that computes the features; part of every key.
        hit_count: Images whose features did not have to be computed.
        miss_count: Images whose features were computed.
    """

    def __init__(self, path: Path, code_fingerprint: str) -> None:
        self.path = path
        self.code_fingerprint = code_fingerprint
        self.hit_count = 0
        self.miss_count = 0
        self._has_failed = False

    def wrap(
        self, encode: Callable[[Tensor], Tensor], backbone: nn.Module, *key_values: object
    ) -> Callable[[Tensor], Tensor]:
        """Return a cached version of `encode`, which maps uint8 images to float16 (N, D).

        Args:
            backbone: The module that `encode` runs, on the CPU. Its weights are part of the key.
            key_values: Every other value on which the features depend.
        """
        environment = (str(torch.__version__), torch.backends.cpu.get_cpu_capability())
        settings_key = compute_cache_key(self.code_fingerprint, environment, key_values)
        encoder_hash = hashlib.sha256(settings_key.encode())
        for tensor in backbone.state_dict().values():
            encoder_hash.update(tensor.numpy().tobytes())

        def compute_image_key(image: np.ndarray) -> bytes:
            image_hash = encoder_hash.copy()
            image_hash.update(np.array(image.shape, np.int64).tobytes())
            image_hash.update(image.tobytes())
            return image_hash.digest()[:16]

        def encode_with_cache(images: Tensor) -> Tensor:
            keys = [compute_image_key(image) for image in images.cpu().numpy()]
            values = self._get_or_compute(keys, images, encode)
            features = np.frombuffer(bytearray().join(values), np.float16).reshape(len(keys), -1)
            return torch.from_numpy(features).to(images.device)

        return encode_with_cache

    def _get_or_compute(
        self, keys: list[bytes], images: Tensor, encode: Callable[[Tensor], Tensor]
    ) -> list[bytes]:
        cached_values: dict[bytes, bytes] = {}
        with self._handle_storage_errors(), closing(self._connect()) as connection:
            cached_values = _read_values(connection, keys)

        missing_indices = {key: index for index, key in enumerate(keys) if key not in cached_values}
        new_values: dict[bytes, bytes] = {}
        if missing_indices:
            features = encode(images[list(missing_indices.values())]).cpu().numpy()
            for key, vector in zip(missing_indices, features, strict=True):
                new_values[key] = vector.tobytes()
        self.miss_count += len(new_values)
        self.hit_count += len(keys) - len(new_values)

        with self._handle_storage_errors(), closing(self._connect()) as connection:
            _write_values(connection, new_values, accessed_keys=keys)
        values = cached_values | new_values
        return [values[key] for key in keys]

    def _connect(self) -> sqlite3.Connection:
        """Open the database. A file with another schema version is replaced."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # After one failure, do not wait for the lock again for every batch.
        timeout = 0 if self._has_failed else LOCK_TIMEOUT_SECONDS
        with closing(sqlite3.connect(self.path, timeout=timeout)) as connection:
            query = (
                "select user_version, (select count(*) from sqlite_master) from pragma_user_version"
            )
            version, table_count = connection.execute(query).fetchone()
        if version != SCHEMA_VERSION:
            if table_count:
                self.path.unlink(missing_ok=True)
            with closing(sqlite3.connect(self.path, timeout=timeout)) as connection:
                connection.executescript(_SCHEMA)
        return sqlite3.connect(self.path, timeout=timeout)

    @contextmanager
    def _handle_storage_errors(self) -> Iterator[None]:
        """Log a storage error and continue. Only a corrupt file is deleted."""
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            if _is_corruption(error):
                logger.warning("Rebuilding the corrupt feature cache %s: %s", self.path, error)
                with suppress(OSError):
                    self.path.unlink()
            elif not self._has_failed:
                self._has_failed = True
                logger.warning(
                    "Cannot use the feature cache %s: %s. Features are recomputed where necessary. "
                    "The file is safe to delete.",
                    self.path,
                    error,
                )


def _is_corruption(error: Exception) -> bool:
    if isinstance(error, UnicodeDecodeError):  # SQLite's message quoted a damaged schema
        return True
    primary_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_OK) & 0xFF
    return primary_code in _CORRUPTION_CODES


def _compute_checksum(key: bytes, value: bytes) -> int:
    """Return the CRC-32 of both, so that a damaged index cannot return another key's value."""
    return zlib.crc32(value, zlib.crc32(key))


def _read_values(connection: sqlite3.Connection, keys: list[bytes]) -> dict[bytes, bytes]:
    """Return the stored values of `keys`, omitting those that fail their checksum."""
    # The casts are for damaged rows, whose columns can have any type.
    query = "select cast(checksum as integer), cast(value as blob) from features where key = ?"
    values = {}
    damaged_count = 0
    with connection:
        connection.execute("begin")  # take the read lock once, not for each key
        for key in keys:
            row = connection.execute(query, [key]).fetchone()
            if row is None:
                continue
            checksum, value = row
            if value and checksum == _compute_checksum(key, value):
                values[key] = value
            else:
                damaged_count += 1
    if damaged_count:
        logger.warning("Recomputing %d damaged entries of the feature cache.", damaged_count)
    return values


def _write_values(
    connection: sqlite3.Connection, values: dict[bytes, bytes], accessed_keys: list[bytes]
) -> None:
    """Store `values` and update the access times, in one transaction."""
    rows = [(key, _compute_checksum(key, value), value) for key, value in values.items()]
    access_time = time.time()
    with connection:
        connection.executemany("replace into features values (?, ?, ?)", rows)
        connection.executemany(
            "replace into accesses values (?, ?)", [(key, access_time) for key in accessed_keys]
        )
        if values and _count_used_bytes(connection) > MAX_CACHE_BYTES:
            _evict_oldest_quarter(connection)


def _count_used_bytes(connection: sqlite3.Connection) -> int:
    query = """
        select (page_count - freelist_count) * page_size
        from pragma_page_count, pragma_freelist_count, pragma_page_size
    """
    return connection.execute(query).fetchone()[0]


def _evict_oldest_quarter(connection: sqlite3.Connection) -> None:
    oldest = "select key from accesses order by time limit (select count(*) / 4 + 1 from accesses)"
    connection.execute(f"delete from features where key in ({oldest})")
    connection.execute(f"delete from accesses where key in ({oldest})")
