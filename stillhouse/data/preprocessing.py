"""Decoding the images of record batches, and resizing them to one height and width."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stillhouse.config.data import FitMode
from stillhouse.data.codec.exif import read_exif_time
from stillhouse.data.codec.images import (
    MissingDecoderError,
    decode_image_with_max_value,
    fit_image,
    fit_images,
    is_jpeg,
    read_image_size,
)
from stillhouse.data.codec.limits import MAX_IMAGE_PIXELS, check_size_limits
from stillhouse.data.codec.records import (
    MAX_BATCH_BYTES,
    MAX_BATCH_RECORDS,
    OriginalImage,
    RecordBatch,
)
from stillhouse.data.codec.thumbnails import make_thumbnails
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.resources import get_cpu_count

ImageSize = Literal["auto"] | int | tuple[int, int] | None

AUTO_MAX_SIDE = 64  # size="auto" does not resize equally sized images up to this side
AUTO_FALLBACK_SIZE = (32, 32)  # size="auto" resizes all other images to this
MIN_JPEG_DRAFT_SIDE = 128  # a JPEG draft keeps at least this side, however small the target size

_MAX_DECODE_THREADS = 8
_MAX_CONCURRENT_PIXELS = 2**27  # in the images that all threads are decoding
_MIN_OVERSIZED_JPEG_BYTES = MAX_IMAGE_PIXELS // 512  # each 8×8 block takes at least one bit
_MIN_THREADED_FILE_BYTES = 2**12  # smaller files decode faster than a thread can receive them

# An entry of a record batch's image list: an encoded file, pixels, or the error from reading it.
_ImageRecord = bytes | np.ndarray | Exception


@dataclass(frozen=True)
class DecodeOptions:
    """How images are decoded and resized, and what is computed from them before resizing.

    Attributes:
        size: The output side or (height, width). None requires equally sized images, and keeps
            their size. "auto" keeps a common size of at most `AUTO_MAX_SIDE`, and otherwise
            resizes to `AUTO_FALLBACK_SIZE`.
        fit: "crop" scales the short side and crops the centre; "resize" stretches.
        channels: 1 or 3 converts to grayscale or RGB. With None, batches may differ in channels.
        compute_digests: Hash each image, into the column `digests`.
        compute_thumbnails: Make a small grayscale copy of each image, into `thumbnails`.
        read_exif_times: Fill `ImageStatistics.exif_times`. It requires `compute_digests`.
        keep_originals: Pass on each image as the source stores it, in `originals`.
        use_jpeg_draft: Decode large JPEG files at a fraction of their size, which is faster.
    """

    size: ImageSize = None
    fit: FitMode = "crop"
    channels: int | None = None
    compute_digests: bool = False
    compute_thumbnails: bool = False
    read_exif_times: bool = False
    keep_originals: bool = False
    use_jpeg_draft: bool = False


@dataclass
class ImageStatistics:
    """Properties of a source's images before resizing. Shapes are (height, width, channels)."""

    shape_counts: Counter[tuple[int, ...]] = field(default_factory=Counter)
    first_image_names: dict[tuple[int, ...], str] = field(default_factory=dict)  # by shape
    # The highest pixel value in files of over 8 bits whose bit depth is unknown, if any.
    max_value: int | None = None
    exif_times: dict[int, datetime] = field(default_factory=dict)  # capture times, by digest


class _DecodedImage(NamedTuple):
    pixels: np.ndarray  # uint8 (H, W, C), already resized if the target size was known
    original_shape: tuple[int, ...]
    digest: int
    thumbnail: np.ndarray | None
    max_value: int | None
    exif_time: datetime | None


def compute_pixel_digest(pixels: np.ndarray) -> int:
    """Return the xxh3_64 hash of an image's pixels, seeded with its shape."""
    return xxh3_64_intdigest(np.ascontiguousarray(pixels).data, _compute_shape_seed(pixels.shape))


@cache
def _compute_shape_seed(shape: tuple[int, ...]) -> int:
    # Digests are stored, and they determine the splits, so this text must stay "(28, 28, 1)".
    shape_text = f"({', '.join(map(str, shape))})"
    return xxh3_64_intdigest(shape_text.encode())


class ImagePreprocessor:
    """Converts the record batches of one source to uint8 images of one height and width.

    Attributes:
        statistics: Properties of the images that were processed so far.
        unreadable: The error message for each image that could not be decoded, by image name.
    """

    def __init__(self, options: DecodeOptions, bit_depth: int | None, *, is_streaming: bool):
        """Create a preprocessor for one pass over a source.

        Args:
            bit_depth: The number of bits in use, in files of over 8 bits that do not state it.
            is_streaming: Whether the consumer releases each batch's pixels. If so, the memory
                limit applies to one batch rather than to the source, and large arrays are sliced.
        """
        self.statistics = ImageStatistics()
        self.unreadable: dict[str, str] = {}
        self._options = options
        self._bit_depth = bit_depth
        self._is_streaming = is_streaming
        self._record_count = 0  # includes unreadable images
        self._first_size: tuple[int, ...] | None = None
        self._first_name = ""
        # None for as long as the images keep their original size.
        self._target_size: tuple[int, int] | None = None
        if isinstance(options.size, int):
            self._target_size = (options.size, options.size)
        elif options.size != "auto":
            self._target_size = options.size

    def process_batches(self, batches: Iterable[RecordBatch]) -> Iterator[RecordBatch]:
        """Yield non-empty batches with (N, H, W, C) image arrays, without unreadable images."""
        # With size="auto", a later image can still change the size of all earlier ones, so
        # batches are buffered until the target size is known.
        pending: list[RecordBatch] = []
        for batch in batches:
            for processed in self._process_batch(batch):
                if self._options.size == "auto" and self._target_size is None:
                    pending.append(processed)
                else:
                    yield from self._flush_pending(pending)
                    yield processed
        yield from self._flush_pending(pending)

    def _flush_pending(self, pending: list[RecordBatch]) -> Iterator[RecordBatch]:
        while pending:
            batch = pending.pop(0)
            yield replace(batch, images=self._resize_images(batch.images))

    def _process_batch(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        if not len(batch):
            return
        if isinstance(batch.images, list):
            # Without a target size, the size of the decoded images is not known in advance.
            image_bytes = math.prod(self._target_size or ()) * (self._options.channels or 3)
            for chunk in self._slice_batch(batch, image_bytes):
                decoded = self._decode_batch(chunk)
                if len(decoded):
                    yield decoded
            return

        self._check_original_size(batch.images.shape[1:3], str(batch.path))
        self._record_count += len(batch)
        image_bytes = math.prod(self._get_output_shape(batch.images))
        self._check_memory_limit(batch, image_bytes)
        self._count_shape(batch.images.shape[1:], len(batch), batch, index=0)
        for chunk in self._slice_batch(batch, image_bytes):
            yield self._process_array_batch(chunk)

    def _slice_batch(self, batch: RecordBatch, image_bytes: int) -> Iterator[RecordBatch]:
        """Slice a batch for a streaming consumer, to at most `MAX_BATCH_BYTES` once resized."""
        chunk_size = max(1, MAX_BATCH_BYTES // image_bytes)
        if chunk_size > MAX_BATCH_RECORDS:
            chunk_size -= chunk_size % MAX_BATCH_RECORDS
        if not self._is_streaming or len(batch) <= chunk_size:
            yield batch
            return
        for start in range(0, len(batch), chunk_size):
            chunk = batch.take(np.arange(start, min(start + chunk_size, len(batch))))
            yield replace(chunk, start_index=batch.start_index + start)

    def _process_array_batch(self, batch: RecordBatch) -> RecordBatch:
        digests = self._collect_digests(map(compute_pixel_digest, batch.images))
        thumbnails = make_thumbnails(batch.images) if self._options.compute_thumbnails else None
        if self._options.keep_originals:
            originals = [OriginalImage(pixels, pixels.shape) for pixels in batch.images]
            batch = replace(batch, originals=originals)
        images = self._resize_images(batch.images)
        return replace(batch, images=images, digests=digests, thumbnails=thumbnails)

    def _decode_batch(self, batch: RecordBatch) -> RecordBatch:
        readable_indices = []
        decoded_images = []
        with warnings.catch_warnings(action="ignore"):
            for index, result in enumerate(self._decode_records(batch.images)):
                self._record_count += 1
                # These do not show that the file is corrupt, so it must not be skipped.
                if isinstance(result, MemoryError):
                    raise result
                if isinstance(result, MissingDecoderError):
                    raise StillhouseError(
                        f"Cannot read {_get_image_name(batch, index)}: {result}.",
                        reason="missing_decoder",
                    )
                if isinstance(result, Exception):
                    message = str(result) or type(result).__name__
                    self.unreadable[_get_image_name(batch, index)] = message
                    continue
                self._register_image(result, batch, index)
                readable_indices.append(index)
                decoded_images.append(result)

        if len(readable_indices) < len(batch):
            batch = batch.take(np.array(readable_indices, dtype=int))
        if self._options.keep_originals:
            shapes = [image.original_shape for image in decoded_images]
            originals = map(OriginalImage, batch.images, shapes, strict=True)
            batch = replace(batch, originals=list(originals))
        if self._options.compute_thumbnails:
            thumbnails = np.array([image.thumbnail for image in decoded_images], np.uint8)
            batch = replace(batch, thumbnails=thumbnails)
        images = self._stack_images([image.pixels for image in decoded_images])
        digests = self._collect_digests(image.digest for image in decoded_images)
        return replace(batch, images=images, digests=digests)

    def _decode_records(self, records: list[_ImageRecord]) -> Iterable[_DecodedImage | Exception]:
        first_record = records[0]
        is_large = isinstance(first_record, bytes) and len(first_record) > _MIN_THREADED_FILE_BYTES
        # Without a target size, one image can change how the next is resized, so order matters.
        if is_large and self._target_size:
            with ThreadPoolExecutor(_select_thread_count(records)) as executor:
                return list(executor.map(self._decode_record, records))
        return map(self._decode_record, records)

    def _decode_record(self, record: _ImageRecord) -> _DecodedImage | Exception:
        """Decode and resize one image, or return its error. This runs in worker threads."""
        if isinstance(record, Exception):
            return record
        options = self._options
        draft_side = None
        if options.use_jpeg_draft:
            draft_side = max((MIN_JPEG_DRAFT_SIDE, *(self._target_size or ())))
        try:
            # A digest determines the image's split, so it must not depend on the target size.
            min_side = None if options.compute_digests else draft_side
            oversized_size = _read_oversized_jpeg_size(record) if options.size is not None else None
            if oversized_size and not min_side:
                min_side = min(oversized_size) // 2  # half scale may be within `MAX_IMAGE_PIXELS`
            pixels, max_value = self._decode_pixels(record, min_side)
            original_shape = pixels.shape
            if oversized_size:
                is_portrait = pixels.shape[0] > pixels.shape[1]  # after EXIF orientation
                original_shape = (*sorted(oversized_size, reverse=is_portrait), pixels.shape[2])
            digest = compute_pixel_digest(pixels) if options.compute_digests else 0
            thumbnail = make_thumbnails(pixels[None])[0] if options.compute_thumbnails else None
            # Decode again as a draft, so that training sees the same pixels as inference.
            is_reducible = draft_side is not None and min(original_shape[:2]) >= 2 * draft_side
            if options.compute_digests and is_reducible and is_jpeg(record):
                pixels, _ = self._decode_pixels(record, draft_side)
        except Exception as error:  # decoders raise many types, and all mean "unreadable"
            return error.with_traceback(None)
        if options.size is not None or options.channels:
            pixels = fit_image(pixels, self._target_size, options.fit, options.channels)
        exif_time = None
        if options.read_exif_times and isinstance(record, bytes):
            exif_time = read_exif_time(record)
        return _DecodedImage(pixels, original_shape, digest, thumbnail, max_value, exif_time)

    def _decode_pixels(
        self, record: bytes | np.ndarray, min_side: int | None
    ) -> tuple[np.ndarray, int | None]:
        if isinstance(record, bytes):
            return decode_image_with_max_value(record, self._bit_depth, min_side)
        return record, None

    def _register_image(self, image: _DecodedImage, batch: RecordBatch, index: int) -> None:
        """Check one decoded image's size, and add it to the statistics."""
        original_size = image.original_shape[:2]
        if self._target_size is None and original_size != self._first_size:
            self._check_original_size(original_size, _get_image_name(batch, index))
        self._count_shape(image.original_shape, 1, batch, index)
        if image.exif_time:
            self.statistics.exif_times[image.digest] = image.exif_time
        if image.max_value is not None:
            self.statistics.max_value = max(image.max_value, self.statistics.max_value or 0)
        self._check_memory_limit(batch, image.pixels.size)

    def _check_original_size(self, size: tuple[int, ...], image_name: str) -> None:
        """Raise if `size` differs from the first image's; with "auto", set the target size instead.

        With "auto", a side over `AUTO_MAX_SIDE` also sets it. Once it is set, nothing is checked.
        """
        if self._target_size is not None:
            return
        if self._first_size is None:
            self._first_size = size
            self._first_name = image_name
        if self._options.size == "auto":
            if size != self._first_size or max(size) > AUTO_MAX_SIDE:
                self._target_size = AUTO_FALLBACK_SIZE
        elif size != self._first_size:
            first_height, first_width = self._first_size
            raise StillhouseError(
                f"The images differ in size: {self._first_name} is {first_height}×{first_width} "
                f"and {image_name} is {size[0]}×{size[1]}. Specify one size for all, such as "
                "`--size 32`, `size=32` or `data.size: 32`.",
                reason="mixed_image_sizes",
            )

    def _count_shape(
        self, shape: tuple[int, ...], image_count: int, batch: RecordBatch, index: int
    ) -> None:
        if shape not in self.statistics.shape_counts:
            self.statistics.first_image_names[shape] = _get_image_name(batch, index)
        self.statistics.shape_counts[shape] += image_count

    def _check_memory_limit(self, batch: RecordBatch, image_bytes: int) -> None:
        is_bounded = self._is_streaming and self._target_size is not None
        resident_count = len(batch) if is_bounded else self._record_count
        check_size_limits(batch.path, resident_count * image_bytes, self._record_count)

    def _get_output_shape(self, images: np.ndarray) -> tuple[int, int, int]:
        height, width = self._target_size or images.shape[1:3]
        return height, width, self._options.channels or images.shape[3]

    def _resize_images(self, images: np.ndarray) -> np.ndarray:
        return fit_images(images, self._get_output_shape(images), self._options.fit)

    def _stack_images(self, images: list[np.ndarray]) -> np.ndarray:
        """Stack images that may differ in channels, or that were decoded before "auto" resolved."""
        shapes = {pixels.shape for pixels in images}
        sizes = {shape[:2] for shape in shapes}
        if len(shapes) > 1 or sizes != {self._target_size or self._first_size}:
            channels = max((shape[2] for shape in shapes), default=1)
            images = [
                fit_image(pixels, self._target_size, self._options.fit, channels)
                for pixels in images
            ]
        return np.array(images, np.uint8)

    def _collect_digests(self, digests: Iterable[int]) -> np.ndarray | None:
        """Consume the lazy `digests` only if the options request them."""
        return np.fromiter(digests, np.uint64) if self._options.compute_digests else None


def _select_thread_count(records: list[_ImageRecord]) -> int:
    """Return a thread count that keeps to `_MAX_CONCURRENT_PIXELS` with the largest record."""
    sizes = (read_image_size(record) for record in records if isinstance(record, bytes))
    pixel_count = min(max(1, *map(math.prod, sizes)), MAX_IMAGE_PIXELS)
    return min(get_cpu_count(), _MAX_DECODE_THREADS, _MAX_CONCURRENT_PIXELS // pixel_count)


def _read_oversized_jpeg_size(record: bytes | np.ndarray) -> tuple[int, int] | None:
    """Return the (height, width) of a JPEG file over `MAX_IMAGE_PIXELS`, or else None."""
    if not isinstance(record, bytes) or len(record) < _MIN_OVERSIZED_JPEG_BYTES:
        return None
    size = read_image_size(record) if is_jpeg(record) else (0, 0)
    return size if math.prod(size) > MAX_IMAGE_PIXELS else None


def _get_image_name(batch: RecordBatch, index: int) -> str:
    if batch.files is not None:
        return batch.files[index]
    return f"{batch.path.name}, image {batch.start_index + index + 1}"
