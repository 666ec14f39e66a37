"""The per-class floors of `report.min_recall`, and the validation images that they require."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from fractions import Fraction

from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

_MAX_LISTED_CLASSES = 20


def compute_required_true_positives(floor: float, image_count: int) -> int:
    """Return how many of a class's `image_count` validation images a decision must recall.

    A threshold that recalls k of n images has an expected recall of k / (n + 1) on new images, as
    in split conformal prediction. The result exceeds `image_count` if there are too few images.
    """
    return math.ceil(_to_fraction(floor) * (image_count + 1))


def compute_min_image_count(floor: float) -> int:
    """Return the fewest validation images that can show `floor`: 99 for 0.99, and 9 for 0.9."""
    exact_floor = _to_fraction(floor)
    return math.ceil(exact_floor / (1 - exact_floor))


def check_recall_floors(
    floors: Mapping[str, float], classes: Sequence[str], validation_labels: Iterable[int]
) -> None:
    """Raise StillhouseError if a floor's class is unknown or has too few validation images."""
    if not floors:
        return
    image_counts = Counter(classes[label] for label in validation_labels)
    for name, floor in floors.items():
        if name not in classes:
            raise StillhouseError(
                f"{paths.PARAMS_FILE}: report.min_recall names the class {name!r}, which the "
                f"dataset does not have. {_suggest_class(name, classes)}",
                reason="unknown_class",
            )
        image_count = image_counts[name]
        min_image_count = compute_min_image_count(floor)
        if image_count < min_image_count:
            max_floor = 1000 * image_count // (image_count + 1) / 1000
            alternative = f", or lower the floor to at most {max_floor}" if image_count else ""
            raise StillhouseError(
                f"{paths.PARAMS_FILE}: report.min_recall is {floor} for the class {name!r}. "
                f"Showing that recall takes at least {min_image_count:,} validation images of the "
                f"class, and there are {image_count:,}. Add images of it or raise "
                f"data.validation{alternative}.",
                reason="too_few_validation_images",
            )


def _to_fraction(floor: float) -> Fraction:
    """Return the decimal as written, since 0.9 / (1 - 0.9) exceeds 9 in floating point."""
    return Fraction(str(floor))


def _suggest_class(name: str, classes: Sequence[str]) -> str:
    names_by_lowercase = {class_name.lower(): class_name for class_name in classes}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=1)
    if matches:
        return f"Did you mean {names_by_lowercase[matches[0]]!r}?"
    listing = ", ".join(map(repr, classes[:_MAX_LISTED_CLASSES]))
    if len(classes) > _MAX_LISTED_CLASSES:
        listing += f" and {len(classes) - _MAX_LISTED_CLASSES:,} more"
    return f"Its classes are {listing}."
