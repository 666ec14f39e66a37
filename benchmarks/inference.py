"""The teacher's throughput on the training images, and each ONNX file's latency for one image."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import defaults
from benchmarks.measurement import BenchmarkResult, time_median
from benchmarks.mnist import to_normalized_tensors
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.models.onnx_runtime import OnnxModel
from stillhouse.utils import paths

TEACHER_ONNX_FILE = paths.MODELS_DIRECTORY / "teacher.onnx"
BASELINE_BATCH_SIZES = (64, 256)
LATENCY_REPEAT_COUNT = 2000


def measure_labelling(
    dataset: PreparedDataset, device_context: DeviceContext, repeat_count: int
) -> Iterator[BenchmarkResult]:
    """Time the teacher's logits. Each baseline gets the fastest of `BASELINE_BATCH_SIZES`."""
    teacher = Classifier.load(paths.TEACHER_FILE)
    images = torch.from_numpy(dataset["train"].images)
    seconds = time_median(partial(teacher.build_predictor(device_context), images), repeat_count)

    network = deepcopy(teacher.networks[0])
    normalized_images, _ = to_normalized_tensors(dataset["train"], device_context.device)
    session = onnxruntime.InferenceSession(TEACHER_ONNX_FILE)

    @torch.inference_mode()
    def run_eager_torch(batch_size: int) -> list:
        loader = DataLoader(TensorDataset(normalized_images), batch_size)
        return [network(batch) for (batch,) in loader]

    def run_onnx_runtime(batch_size: int) -> list:
        return [session.run(None, {"images": batch.numpy()}) for batch in images.split(batch_size)]

    baselines = {"eager torch with a DataLoader": run_eager_torch, "ONNX Runtime": run_onnx_runtime}
    for name, run_baseline in baselines.items():
        baseline_seconds, batch_size = min(
            (time_median(partial(run_baseline, batch_size), repeat_count), batch_size)
            for batch_size in BASELINE_BATCH_SIZES
        )
        task = f"Label {len(images):,} images"
        note = f"the baseline's batch size is {batch_size}"
        yield BenchmarkResult(task, seconds, name, baseline_seconds, note)


def measure_latency() -> Iterator[BenchmarkResult]:
    teacher_seconds = _time_single_image(TEACHER_ONNX_FILE)
    for student_name in defaults.STUDENTS:
        for filename in (f"{student_name}.onnx", f"{student_name}-int8.onnx"):
            seconds = _time_single_image(paths.MODELS_DIRECTORY / filename)
            task = f"One image through {filename}"
            yield BenchmarkResult(task, seconds, TEACHER_ONNX_FILE.name, teacher_seconds)


def _time_single_image(onnx_file: Path) -> float:
    model = OnnxModel(onnx_file)
    inputs = {"images": np.zeros((1, *model.input_shape), np.uint8)}
    return time_median(partial(model.session.run, None, inputs), LATENCY_REPEAT_COUNT)
