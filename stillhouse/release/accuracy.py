"""The statements about a released model's accuracy, which the headline and the card share."""

import numpy as np

from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.release.evaluated_model import EvaluatedModel
from stillhouse.release.registry import Headline
from stillhouse.report.formatting import format_percent
from stillhouse.utils.errors import StillhouseError

MIN_RELIABLE_TEST_IMAGES = 200  # with fewer, an accuracy is uncertain by about five points
# A significant difference between validation and test accuracy is ignored below this size.
MIN_CONTRADICTING_DIFFERENCE = 0.01


def describe_accuracy(model: EvaluatedModel, confidence: float) -> Headline:
    """Return the lines Accuracy, Weakest, Range, Floor and Warning, as far as they apply."""
    test_metrics = model.compute_unseen_metrics("test")
    validation_metrics = model.compute_unseen_metrics("validation")
    lines = [("Accuracy", _describe_figures(model, test_metrics, validation_metrics))]
    metrics_by_split = {"validation": validation_metrics, "test": test_metrics}
    if test_metrics.image_count or validation_metrics.image_count:
        lines.append(("Weakest", _describe_weakest_class(metrics_by_split)))
    if test_metrics.image_count:
        lines.append(("Range", _describe_range(model, confidence)))
    if model.logit_offsets and validation_metrics.image_count:
        lines.append(("Floor", _describe_floor_cost(model)))
    if 0 < test_metrics.image_count < MIN_RELIABLE_TEST_IMAGES:
        warning = (
            f"With only {test_metrics.image_count} test images, the accuracy is imprecise. "
            "Label more images."
        )
        lines.append(("Warning", warning))
    return tuple(lines)


def list_range_contradictions(model: EvaluatedModel, confidence: float) -> dict[str, str]:
    """Return the reasons why the test accuracy may not generalize, as sentences by reason code."""
    test_metrics = model.compute_unseen_metrics("test")
    validation_metrics = model.compute_unseen_metrics("validation")
    contradictions = {}
    if not model.has_training_record:
        contradictions["no_training_record"] = "The test images may include training images."
    if _differ_significantly(validation_metrics, test_metrics, confidence):
        difference = validation_metrics.accuracy - test_metrics.accuracy
        direction = "above" if difference > 0 else "below"
        contradictions["validation_differs"] = (
            f"Validation accuracy is {100 * abs(difference):.1f} points {direction} test accuracy, "
            "which chance does not explain."
        )
    supports = dict(zip(test_metrics.classes, test_metrics.support, strict=True))
    all_classes = dict.fromkeys([*model.predictor.classes, *test_metrics.classes])
    if untested_classes := [name for name in all_classes if not supports.get(name)]:
        names = format_truncated_list(untested_classes)
        contradictions["untested_classes"] = f"There are no test images of {names}."
    for caveat in model.dataset.caveats:
        contradictions[caveat.kind] = f"{caveat.message} {caveat.remedy}"
    return contradictions


def describe_change(model: EvaluatedModel, replaced_model: EvaluatedModel) -> str:
    """Compare two models on the test images that neither was trained on, or say why they cannot."""
    previous = f"the previous release, {replaced_model.name}"
    indices = np.intersect1d(
        model.get_unseen_indices("test"), replaced_model.get_unseen_indices("test")
    )
    obstacle = None
    if set(model.predictor.classes) != set(replaced_model.predictor.classes):
        obstacle = "their classes differ"
    elif not replaced_model.has_training_record:
        obstacle = "there is no record of that model's training images"
    elif not model.has_training_record:
        obstacle = "there is no record of this model's training images"
    elif not len(indices):
        obstacle = "each test image was a training image of one of them"
    if obstacle:
        return f"it cannot be compared with {previous}, because {obstacle}."

    accuracy = model.compute_metrics(indices).accuracy
    try:
        previous_accuracy = replaced_model.compute_metrics(indices).accuracy
    except StillhouseError:  # an unavailable source must not prevent a rollback
        return f"it cannot be compared with {previous}, which needs the source at another size."
    percent = format_percent(accuracy, len(indices))
    previous_percent = format_percent(previous_accuracy, len(indices))
    if percent == previous_percent:
        comparison = f"the same as {previous}: {percent}"
    else:
        direction = "up" if accuracy > previous_accuracy else "down"
        comparison = f"{direction} from {previous_percent} for {previous}, to {percent}"
    return f"{comparison} on the same {len(indices):,} test images, which neither was trained on."


def _describe_figures(
    model: EvaluatedModel,
    test_metrics: ClassificationMetrics,
    validation_metrics: ClassificationMetrics,
) -> str:
    figures = [
        f"{format_percent(metrics.accuracy, metrics.image_count)} on "
        f"{metrics.image_count:,} {split} images"
        if metrics.image_count
        else f"not measured on {split} images"
        for split, metrics in (("test", test_metrics), ("validation", validation_metrics))
    ]
    text = ", and ".join(figures)
    if not model.has_training_record:
        return f"{text}. There is no record of its training images, so these may be among them."
    excluded_test_count = len(model.dataset.get_indices("test")) - test_metrics.image_count
    excluded_validation_count = (
        len(model.dataset.get_indices("validation")) - validation_metrics.image_count
    )
    if excluded_test_count or excluded_validation_count:
        return (
            f"{text}. This leaves out {excluded_test_count:,} test and "
            f"{excluded_validation_count:,} validation images that it was trained on."
        )
    return f"{text}."


def _describe_weakest_class(metrics_by_split: dict[str, ClassificationMetrics]) -> str:
    """Name the class with the lowest recall in either split, and give its recall in both."""
    measured = {
        split: metrics for split, metrics in metrics_by_split.items() if metrics.image_count
    }
    worst_classes = [metrics.find_worst_class() for metrics in measured.values()]
    name, recall = min(worst_classes, key=lambda worst_class: worst_class[1])
    if recall == 1:
        return "no class has an error."
    figures = []
    for split, metrics in measured.items():
        label = metrics.classes.index(name)
        if support := metrics.support[label]:
            percent = format_percent(metrics.recalls[label], support)
            figures.append(f"{percent} on {support:,} {split} images")
    return f"class {name}, with a recall of {', and '.join(figures)}."


def _describe_range(model: EvaluatedModel, confidence: float) -> str:
    if contradictions := list_range_contradictions(model, confidence):
        return f"none can be given. {' '.join(contradictions.values())}"
    metrics = model.compute_unseen_metrics("test")
    low, high = (
        format_percent(bound, metrics.image_count)
        for bound in metrics.compute_accuracy_interval(confidence)
    )
    return f"{low} to {high} on images like the test images ({100 * confidence:g}% confidence)."


def _differ_significantly(
    first: ClassificationMetrics, second: ClassificationMetrics, confidence: float
) -> bool:
    """Compare two accuracies on independent images with Fisher's exact test."""
    from scipy.stats import fisher_exact  # slow to import

    if not first.image_count or not second.image_count:
        return False
    if abs(first.accuracy - second.accuracy) < MIN_CONTRADICTING_DIFFERENCE:
        return False
    table = [
        [metrics.error_count, metrics.image_count - metrics.error_count]
        for metrics in (first, second)
    ]
    return bool(fisher_exact(table).pvalue < 1 - confidence)


def _describe_floor_cost(model: EvaluatedModel) -> str:
    """Say what the decision shift for `report.min_recall` gains and costs on validation images."""
    before = model.compute_unseen_metrics("validation", is_shifted=False)
    after = model.compute_unseen_metrics("validation")

    def describe_recalls(labels: np.ndarray) -> str:
        return format_truncated_list(
            [
                f"{after.classes[label]} from "
                f"{format_percent(before.recalls[label], after.support[label])} to "
                f"{format_percent(after.recalls[label], after.support[label])}"
                for label in labels
            ]
        )

    differences = np.nan_to_num(after.recalls - before.recalls)
    order = np.argsort(-np.abs(differences), kind="stable")
    gains = describe_recalls(order[differences[order] > 0])
    losses = describe_recalls(order[differences[order] < 0])
    return (
        "the decision is shifted to meet report.min_recall. On validation images, that raises the "
        f"recall of {gains or 'no class'}, and lowers that of {losses or 'no class'}. Accuracy is "
        f"{format_percent(after.accuracy, after.image_count)} with the shift and "
        f"{format_percent(before.accuracy, before.image_count)} without it."
    )
