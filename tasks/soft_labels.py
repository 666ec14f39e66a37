"""The `soft_labels` stage: store the teacher's outputs for each image and its augmented views."""

import logging
import os
from dataclasses import replace

import torch

from stillhouse.artifacts.prepared import PreparedDataset, load_prepared_dataset
from stillhouse.artifacts.soft_labels import SoftLabelStore
from stillhouse.config.schema import PipelineConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.models.onnx_runtime import OnnxModel, read_embedded_onnx
from stillhouse.training.soft_labels import TeacherFn, generate_soft_labels
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.hashing import compute_sha256

from .runtime import run_stage
from .runtime.caches import open_feature_cache
from .runtime.device import configure_device

logger = logging.getLogger(__name__)


def run_soft_labels(config: PipelineConfig) -> None:
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    device_context = configure_device("soft_labels")
    teacher_id = compute_sha256(paths.TEACHER_FILE)
    onnx_content = read_embedded_onnx(paths.TEACHER_FILE)
    if onnx_content:
        teacher_fn, device_context = _build_onnx_teacher_fn(onnx_content, device_context)
        store = generate_soft_labels(
            teacher_fn, teacher_id, dataset, config.soft_labels, device_context
        )
    else:
        teacher = Classifier.load(paths.TEACHER_FILE)
        with open_feature_cache() as feature_cache:
            teacher_fn = teacher.build_predictor(
                device_context,
                return_features=config.soft_labels.features > 0,
                feature_cache=feature_cache,
            )
            store = generate_soft_labels(
                teacher_fn,
                teacher_id,
                dataset,
                config.soft_labels,
                device_context.adapt_to_model(teacher),
                input_shape=teacher.model_spec.input_shape,
                is_frozen_backbone=teacher.model_spec.frozen == "all",
            )
    store.save(paths.SOFT_LABELS_FILE)
    _log_summary(store, dataset)


def _build_onnx_teacher_fn(
    onnx_content: bytes, device_context: DeviceContext
) -> tuple[TeacherFn, DeviceContext]:
    """Return a function from images to logits, and the device that ONNX Runtime really uses."""
    model = OnnxModel(onnx_content, torch.get_num_threads(), device_context.device.index)
    requested_device = os.environ.get("STILLHOUSE_DEVICE", "")
    if model.is_on_gpu:
        device_context = replace(device_context, dtype=torch.float32)
    elif requested_device.startswith("cuda"):
        raise StillhouseError(
            f"An ONNX teacher runs on {requested_device} only with onnxruntime-gpu instead of "
            "onnxruntime: `pip uninstall onnxruntime`, then `pip install onnxruntime-gpu`. "
            "Or use --device auto.",
            reason="device_unavailable",
        )
    else:
        device_context = DeviceContext(torch.device("cpu"))
    return lambda images: model(images.cpu().numpy()), device_context


def _log_summary(store: SoftLabelStore, dataset: PreparedDataset) -> None:
    view_count, image_count, class_count = store.arrays["logits"].shape
    logger.info(
        f"Wrote {paths.SOFT_LABELS_FILE}: logits for {image_count:,} images × "
        f"{view_count + 1:,} views (one unaugmented) × {class_count:,} classes, and for "
        f"{len(dataset.samples) - image_count:,} other images without augmentation; "
        f"computed on {store.metadata['device']} in {store.metadata['precision']}."
    )


if __name__ == "__main__":
    run_stage(run_soft_labels)
