"""The export manifest: stillhouse.json in a directory, or the same JSON embedded in one file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillhouse.artifacts.dataset import Dataset
from stillhouse.data.codec.streams import wrap_read_errors
from stillhouse.utils.errors import StillhouseError, check_format_version

MANIFEST_FILENAME = "stillhouse.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    """The metadata of an exported dataset that its format cannot store.

    Attributes:
        format: The name of the format.
        classes: The class names, in label order.
        image_shape: Height, width and channels.
        split_sizes: The image count of each split.
        files: The names of the entries in the export's directory.
        ids: For the imagefolder format, the image id of each file, in dataset order.
    """

    format: str
    classes: list[str]
    image_shape: list[int]
    split_sizes: dict[str, int]
    files: list[str] = field(default_factory=list)
    ids: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_dataset(cls, dataset: Dataset, format_name: str) -> Manifest:
        """Describe `dataset`, leaving `files` and `ids` empty."""
        first_split = next(iter(dataset.splits.values()))
        return cls(
            format=format_name,
            classes=list(dataset.classes),
            image_shape=list(first_split.images.shape[1:]),
            split_sizes={name: len(split) for name, split in dataset.splits.items()},
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Manifest:
        """Invert `to_dict`. Use `parse_manifest` to check the version and wrap errors too."""
        manifest = cls(
            format=stored["format"],
            classes=stored["classes"],
            image_shape=stored["shape"],
            split_sizes=stored["splits"],
            files=stored.get("files", []),
            ids=stored.get("ids", {}),
        )
        unknown_keys = stored.keys() - manifest.to_dict().keys()
        if unknown_keys:
            raise ValueError(f"the manifest has the unknown keys {sorted(unknown_keys)}")
        manifest._check_field_types()
        return manifest

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "format": self.format,
            "classes": self.classes,
            "shape": self.image_shape,
            "splits": self.split_sizes,
            "files": self.files,
            "ids": self.ids,
        }

    def to_bytes(self) -> bytes:
        """Serialize to JSON. Readers recognize an embedded manifest by its leading "{"."""
        return json.dumps(self.to_dict(), indent=1).encode()

    def check_image_count(self, source: object, actual_count: int) -> None:
        """Raise a `StillhouseError` that names `source` unless the split sizes sum to the count."""
        expected_count = sum(self.split_sizes.values())
        if actual_count != expected_count:
            raise StillhouseError(
                f"{source} holds {actual_count:,} images but was written with {expected_count:,}. "
                "Copy it again or, if you changed a directory on purpose, delete its "
                f"{MANIFEST_FILENAME}.",
                reason="image_count_mismatch",
            )

    def _check_field_types(self) -> None:
        strings = [*self.classes, *self.files, *self.ids.values()]
        integers = [*self.image_shape, *self.split_sizes.values()]
        if not (
            isinstance(self.classes, list)
            and len(self.image_shape) == 3
            and all(isinstance(value, str) for value in strings)
            and all(isinstance(value, int) for value in integers)
        ):
            raise ValueError("a manifest field has the wrong type")


def parse_manifest(content: bytes, path: Path) -> Manifest:
    """Parse the JSON of a manifest that was read from `path`.

    Raises:
        StillhouseError: If it is malformed, or its version is not supported.
    """
    with wrap_read_errors(path):
        stored = json.loads(content)
        check_format_version(path, stored["version"], FORMAT_VERSION)
        return Manifest.from_dict(stored)


def load_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in `directory`, or None if it has no stillhouse.json."""
    path = directory / MANIFEST_FILENAME
    with wrap_read_errors(path):
        if not path.is_file():
            return None
        return parse_manifest(path.read_bytes(), path)


def find_export_manifest(path: Path) -> Manifest | None:
    """Return the parent directory's manifest if it lists `path`, a file or a split's directory."""
    manifest = load_manifest(path.parent)
    if manifest is None:
        return None
    # The stem matches a file that was compressed after the export.
    is_listed = path.name in manifest.files or path.stem in manifest.files
    return manifest if is_listed else None
