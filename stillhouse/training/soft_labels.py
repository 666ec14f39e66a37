"""Soft-label generation: the teacher's one pass over the images and their views."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.artifacts.soft_labels import TRANSFER_SPLITS, SoftLabelStore
from stillhouse.config.training import AugmentationConfig, SoftLabelsConfig
from stillhouse.models.devices import DeviceContext
from stillhouse.training.augmentation import AugmentationParams
from stillhouse.training.batches import count_passes_per_epoch
from stillhouse.training.image_source import ImageSource, iter_unaugmented
from stillhouse.training.phases import PhaseTracker, ProgressCounter
from stillhouse.utils.errors import StillhouseError

MAX_STORE_BYTES = 8 * 10**9  # of logits and features; every student holds them in memory
MAX_BACKBONE_VIEWS = 3000  # augmented images, in total, that a frozen backbone runs on
PCA_SAMPLE_SIZE = 4096  # images whose features give the principal components
SOFT_LABEL_STREAM = 1  # makes these views independent of the teacher's training views

PCA_PHASE = "PCA of the features"
TRANSFER_PHASE = "training images and views"
HELD_OUT_PHASE = "held-out images"

# Maps uint8 images N×H×W×C to N×(classes + features): the logits, then any features.
TeacherFn = Callable[[Tensor], np.ndarray]


def generate_soft_labels(
    teacher_fn: TeacherFn,
    teacher_id: str,
    dataset: PreparedDataset,
    config: SoftLabelsConfig,
    device_context: DeviceContext,
    input_shape: tuple[int, ...] | None = None,
    is_frozen_backbone: bool = False,
) -> SoftLabelStore:
    """Run the teacher on every unaugmented image, and on the views of the transfer set.

    The transfer set is the images that students train on: the train and unlabelled splits.

    Args:
        teacher_id: Identifies the teacher in the store's metadata.
        input_shape: The teacher's (height, width, ...). Defaults to the dataset's.
        is_frozen_backbone: The teacher is a head on a frozen backbone. It then gets fewer views,
            which depend only on each image's hash, so that cached features stay valid.

    Raises:
        StillhouseError: If the store would be too large, or an output does not fit in float16.
    """
    input_shape = input_shape or dataset.image_shape
    images = dataset.samples.images
    class_count = len(dataset.classes)
    transfer_indices = dataset.get_indices(*TRANSFER_SPLITS)
    held_out_indices = np.setdiff1d(np.arange(len(dataset.samples)), transfer_indices)
    augmentation = _build_augmentation(dataset, transfer_indices, config, is_frozen_backbone)

    phase_names = [TRANSFER_PHASE, HELD_OUT_PHASE]
    if config.features:
        phase_names.insert(0, PCA_PHASE)
    phases = PhaseTracker("soft labels", phase_names)

    projection = None
    if config.features:
        sample_indices = transfer_indices[:: len(transfer_indices) // PCA_SAMPLE_SIZE + 1]
        with phases.track(PCA_PHASE, len(sample_indices)) as report_progress:
            chunks = iter_unaugmented(images, sample_indices, input_shape, device_context)
            outputs = _run_teacher(teacher_fn, chunks, ProgressCounter(report_progress))
            sample_features = np.concatenate(list(outputs))[:, class_count:]
            projection = PcaProjection(sample_features, config.features)

    source = ImageSource(images, transfer_indices, input_shape, device_context, augmentation)
    view_count = 1 + len(augmentation.strengths)  # with the unaugmented view 0
    component_count = projection.component_count if projection else 0
    logits = np.empty((view_count, len(source), class_count), np.float16)
    features = np.empty((view_count, len(source), component_count), np.float16)
    with phases.track(TRANSFER_PHASE, view_count * len(source)) as report_progress:
        progress = ProgressCounter(report_progress)
        for view_index in range(view_count):
            outputs = _run_teacher(teacher_fn, source.iter_chunks(view_index), progress)
            for indices, output in zip(source.split_indices(), outputs, strict=True):
                logits[view_index, indices] = output[:, :class_count]
                if projection:
                    features[view_index, indices] = projection(output[:, class_count:])

    unaugmented_logits = np.empty((len(dataset.samples), class_count), np.float16)
    unaugmented_logits[transfer_indices] = logits[0]
    with phases.track(HELD_OUT_PHASE, len(held_out_indices)) as report_progress:
        chunks = iter_unaugmented(images, held_out_indices, input_shape, device_context)
        outputs = _run_teacher(teacher_fn, chunks, ProgressCounter(report_progress))
        # Copies, because a slice would keep its chunk's features in memory.
        held_out_logits = [output[:, :class_count].copy() for output in outputs]
        unaugmented_logits[held_out_indices] = np.concatenate(held_out_logits)

    arrays = {
        "plain": unaugmented_logits,
        "logits": logits[1:],
        "strengths": augmentation.strengths,
        "codes": augmentation.quantized_params,
        "partners": augmentation.mixup_indices,
    }
    if component_count:
        arrays["features"] = features
    metadata = {
        "teacher": teacher_id,
        "data": dataset.fingerprint,
        "device": device_context.name,
        "precision": device_context.precision,
        "augment": config.augment.to_dict(),
        "seed": config.seed,
    }
    return SoftLabelStore(arrays, metadata)


def get_stored_augmentation(store: SoftLabelStore) -> AugmentationParams:
    """Return the parameters that replay the views in `store`."""
    limits = store.metadata["augment"]
    config = AugmentationConfig(
        rotate=limits["rotate"],
        scale=limits["scale"],
        shift=limits["shift"],
        elastic=limits["elastic"],
        crop=limits.get("crop", 0.0),  # absent from the stores of release 0.1.0
        mixup=limits["mixup"],
        flip=limits["flip"],
    )
    arrays = store.arrays
    return AugmentationParams(config, arrays["strengths"], arrays["codes"], arrays["partners"])


class PcaProjection:
    """Projects features onto their leading principal components, scaled to a mean square of 1."""

    def __init__(self, sample: np.ndarray, max_components: int) -> None:
        """Fit the projection to `sample`, N×features."""
        features = torch.from_numpy(sample).double()
        self.component_count = min(max_components, features.shape[1])
        mean = features.mean(0)
        centered = features - mean
        eigenvectors = torch.linalg.eigh(centered.T @ centered).eigenvectors  # ascending
        components = eigenvectors.flip(1)[:, : self.component_count]
        root_mean_square = (centered @ components).square().mean().sqrt().clamp(min=1e-12)
        self._mean = mean.float()
        self._components = (components / root_mean_square).float()

    def __call__(self, features: np.ndarray) -> np.ndarray:
        centered = torch.from_numpy(features).float() - self._mean
        return (centered @ self._components).numpy()


def cap_view_count(view_count: int, image_count: int) -> int:
    """Return how many views of each image a frozen backbone gets: see `MAX_BACKBONE_VIEWS`."""
    return min(view_count, MAX_BACKBONE_VIEWS // image_count)


def compute_view_count(
    dataset: PreparedDataset, config: SoftLabelsConfig, is_frozen_backbone: bool = False
) -> int:
    """Return the number of augmented views that the store will hold.

    Raises:
        StillhouseError: If the store would exceed `MAX_STORE_BYTES`.
    """
    image_count = len(dataset.get_indices(*TRANSFER_SPLITS))
    if is_frozen_backbone:
        view_count = cap_view_count(config.views, image_count)
    else:
        view_count = config.views * count_passes_per_epoch(image_count)
    bytes_per_image = np.dtype(np.float16).itemsize * (len(dataset.classes) + config.features)
    store_bytes = view_count * image_count * bytes_per_image
    if store_bytes > MAX_STORE_BYTES:
        max_views = config.views * MAX_STORE_BYTES // store_bytes
        raise StillhouseError(
            f"params.yaml: soft_labels.views={config.views} needs {store_bytes / 1e9:.0f} GB of "
            f"soft labels for this dataset, and the limit is {MAX_STORE_BYTES / 1e9:.0f} GB. "
            f"Set soft_labels.views to {max_views} or fewer.",
            reason="soft_labels_too_large",
        )
    return view_count


def _build_augmentation(
    dataset: PreparedDataset,
    indices: np.ndarray,
    config: SoftLabelsConfig,
    is_frozen_backbone: bool,
) -> AugmentationParams:
    view_count = compute_view_count(dataset, config, is_frozen_backbone)
    if is_frozen_backbone:
        image_hashes = dataset.get_image_hashes(indices)
        return AugmentationParams.from_image_hashes(
            config.augment, view_count, image_hashes, config.seed
        )
    return AugmentationParams.sample(
        config.augment, view_count, len(indices), config.seed, SOFT_LABEL_STREAM
    )


def _run_teacher(
    teacher_fn: TeacherFn, chunks: Iterable[Tensor], progress: ProgressCounter
) -> Iterator[np.ndarray]:
    for chunk in chunks:
        output = teacher_fn(chunk)
        if not (np.abs(output) < np.finfo(np.float16).max).all():
            raise StillhouseError(
                "The teacher's outputs are NaN or exceed the range of float16. "
                "Lower teacher.learning_rate in params.yaml.",
                reason="non_finite_logits",
            )
        progress.add(len(chunk))
        yield output
