"""The capture time in an image file's EXIF metadata."""

import io
from datetime import datetime

from PIL import ExifTags, Image

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_EXIF_MARKERS = (b"Exif", b"eXIf", b"EXIF")  # of JPEG, HEIF and AVIF; of PNG; of WebP


def read_exif_time(content: bytes) -> datetime | None:
    """Return the tag DateTimeOriginal, or None if it is missing or malformed.

    The tag DateTime is ignored, because editors set it to the time of the edit.
    """
    # Searching for a marker is much faster than parsing the header of a small file.
    has_marker = any(marker in content for marker in _EXIF_MARKERS)
    if not has_marker and not content.startswith(_TIFF_SIGNATURES):
        return None
    try:
        tags = Image.open(io.BytesIO(content)).getexif().get_ifd(ExifTags.IFD.Exif)
        text = tags[ExifTags.Base.DateTimeOriginal]  # "2023:05:14 10:15:02"
        return datetime.fromisoformat(f"{text[:10].replace(':', '-')} {text[11:19]}")
    except Exception:  # Pillow raises many types for malformed metadata
        return None
