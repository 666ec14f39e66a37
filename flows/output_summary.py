"""Describes the outputs of a run that ends before the release."""

from pathlib import Path

from stillhouse.flows.dvc.planning import ExecutionPlan
from stillhouse.report.formatting import format_file_size
from stillhouse.utils import paths


def describe_outputs(plan: ExecutionPlan) -> str:
    """Return a line for each output of the plan's targets, with its counts and its size."""
    outputs = [Path(path) for stage_paths in plan.target_outputs.values() for path in stage_paths]
    # dvc.yaml lists the prepared dataset file by file.
    outputs = [path.parent if path.parent == paths.PREPARED_DIRECTORY else path for path in outputs]
    lines = [
        f"{path}: {_describe_content(path)}{_describe_size(path)}."
        for path in dict.fromkeys(outputs)
    ]
    return "\n".join(["Outputs:", *lines])


def _describe_size(path: Path) -> str:
    if path.is_file():
        return format_file_size(path.stat().st_size)
    sizes = [file.stat().st_size for file in path.rglob("*") if file.is_file()]
    return f"{format_file_size(sum(sizes))} in {len(sizes):,} file{'' if len(sizes) == 1 else 's'}"


def _describe_content(path: Path) -> str:
    if path not in (paths.PREPARED_DIRECTORY, paths.SOFT_LABELS_FILE):
        return ""
    from safetensors import safe_open

    from stillhouse.artifacts.dataset import SPLIT_NAMES
    from stillhouse.artifacts.prepared import load_prepared_dataset

    if path == paths.SOFT_LABELS_FILE:
        with safe_open(path, "numpy") as store:
            image_count, class_count = store.get_slice("plain").get_shape()
            view_count, augmented_count, _ = store.get_slice("logits").get_shape()
        return (
            f"{image_count:,} images and {view_count * augmented_count:,} augmented views "
            f"in {class_count:,} classes; "
        )
    dataset = load_prepared_dataset(path)
    split_sizes = {split: len(dataset.get_indices(split)) for split in SPLIT_NAMES}
    counts = ", ".join(f"{size:,} {split}" for split, size in split_sizes.items() if size)
    return f"{len(dataset.classes):,} classes; {counts} images; "
