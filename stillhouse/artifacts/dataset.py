"""The in-memory dataset that every format is read into and written from."""

from dataclasses import dataclass, field, replace

import numpy as np

from stillhouse.utils.errors import StillhouseError

SPLIT_NAMES = ("train", "validation", "test", "unlabelled")


@dataclass(frozen=True, eq=False)
class Split:
    """N samples, stored as columns of equal length.

    Attributes:
        images: uint8, N×H×W×C.
        labels: int64 class indices, or None if the split is unlabelled.
        ids: Unique strings.
        soft_labels: float32 probabilities, N×classes.
        digests: uint64 hashes of the pixels before resizing, from `load(..., digests=True)`.
        files: Each image's path in the source, if the images are separate files.
        thumbnails: uint8, N×24×24, for near-duplicate detection.
    """

    images: np.ndarray
    labels: np.ndarray | None
    ids: np.ndarray
    soft_labels: np.ndarray | None = None
    digests: np.ndarray | None = None
    files: np.ndarray | None = None
    thumbnails: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: np.ndarray | slice) -> "Split":
        """Return the samples selected by `rows`: indices, a boolean mask or a slice."""
        columns = {name: column[rows] for name, column in vars(self).items() if column is not None}
        return replace(self, **columns)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Named splits that share one list of classes.

    Attributes:
        classes: Class names. Labels are indices into this list.
        splits: The splits, keyed by names from `SPLIT_NAMES`.
        format: The name of the format that the dataset was read from.
        unreadable: The error message for each skipped file, keyed by its path.
        notes: Messages for the user on how the source was interpreted.
    """

    classes: list[str]
    splits: dict[str, Split]
    format: str | None = None
    unreadable: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Split:
        if name not in self.splits:
            raise StillhouseError(
                f"No split named {name!r}. The splits are: {', '.join(self.splits)}.",
                reason="unknown_split",
            )
        return self.splits[name]
