"""Size limits on input, checked before it takes memory or disk space."""

from stillhouse.utils.errors import StillhouseError

MAX_BYTES = 16 * 2**30  # a dataset's pixels, one array, or an extracted archive
MAX_IMAGE_BYTES = 2**29  # one image file or record
MAX_IMAGE_PIXELS = 2**26  # one decoded image, such as 8,192×8,192
MAX_LINE_LENGTH = 2**24  # characters in one CSV line
MAX_TABLE_BYTES = 2**30  # one label table
MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000


def check_size_limits(source: object, byte_count: int, image_count: int = 0) -> None:
    """Raise a `StillhouseError` that names `source` if it exceeds `MAX_BYTES` or `MAX_IMAGES`."""
    if byte_count > MAX_BYTES:
        size = f"{byte_count / 2**30:,.1f} GiB"
        limit = f"{MAX_BYTES / 2**30:g} GiB"
    elif image_count > MAX_IMAGES:
        size = f"{image_count:,} images"
        limit = f"{MAX_IMAGES:,}"
    else:
        return
    raise StillhouseError(
        f"{source} holds at least {size}, which exceeds the limit of {limit}. "
        "Use fewer or smaller images.",
        reason="size_limit_exceeded",
    )
