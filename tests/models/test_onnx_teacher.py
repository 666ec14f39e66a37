"""Importing a pretrained ONNX teacher that another tool exported."""

from dataclasses import replace

import pytest
import torch
from support.synthetic import compute_accuracy

from stillhouse.artifacts.predictions import get_predictions_path, load_predictions
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.config.training import OnnxConfig
from stillhouse.tasks.export import run_export
from stillhouse.tasks.report import run_report
from stillhouse.tasks.soft_labels import run_soft_labels
from stillhouse.tasks.teacher import run_teacher
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TEACHER_PATH = "custom/teacher/external.onnx"
INCOMPATIBLE = "onnx_teacher_incompatible"
MISCONFIGURED = "onnx_teacher_misconfigured"


class ExternalClassifier(torch.nn.Module):
    """Takes 24×20 images in [-1, 1], and orders the striped dataset's classes in reverse."""

    def __init__(self, layout, outputs_probabilities):
        super().__init__()
        self.layout = layout
        self.outputs_probabilities = outputs_probabilities

    def forward(self, inputs):
        if self.layout == "NHWC":
            inputs = inputs.permute(0, 3, 1, 2)
        grayscale = inputs.mean(1, keepdim=True)
        band_means = torch.nn.functional.avg_pool2d(grayscale, (6, 20)).flatten(1)
        # With the correct normalization, the bright band's mean is 0.05.
        logits = -20 * (band_means.flip(1) - 0.05).abs()
        extra_class_logit = logits[:, :1] * 0 - 3
        logits = torch.cat([logits, extra_class_logit], 1)
        return logits.softmax(1) if self.outputs_probabilities else logits


@pytest.fixture
def import_teacher(prepared_dataset, small_config):
    def export_and_import(
        actual_layout="NCHW", outputs_probabilities=False, has_dynamic_batch=True, **overrides
    ):
        paths.CUSTOM_TEACHER_DIRECTORY.mkdir(parents=True)
        input_shape = (1, 3, 24, 20) if actual_layout == "NCHW" else (1, 24, 20, 3)
        torch.onnx.export(
            ExternalClassifier(actual_layout, outputs_probabilities),
            (torch.zeros(input_shape),),
            TEACHER_PATH,
            input_names=["x"],
            dynamic_axes={"x": {0: "n"}} if has_dynamic_batch else None,
            opset_version=11,
            dynamo=False,
        )
        correct_config = OnnxConfig(
            file=TEACHER_PATH,
            layout=actual_layout,
            mean=(0.5,),
            std=(0.5,),
            classes=(*prepared_dataset.classes[::-1], "other"),
        )
        teacher_config = replace(small_config.teacher, onnx=replace(correct_config, **overrides))
        run_teacher(replace(small_config, teacher=teacher_config))

    return export_and_import


@pytest.mark.parametrize(
    "options",
    [{}, {"actual_layout": "NHWC", "outputs_probabilities": True, "output": "probabilities"}],
)
def test_imported_teacher_passes_through_the_later_stages(
    import_teacher, prepared_dataset, small_config, options
):
    import_teacher(**options)
    run_soft_labels(small_config)
    run_export(small_config, "teacher")
    run_report(small_config)

    test_logits = load_predictions(get_predictions_path("teacher"))[0].test_logits
    store = load_soft_labels(paths.SOFT_LABELS_FILE, prepared_dataset)
    train_logits = store.arrays["plain"][prepared_dataset.get_indices("train")]
    assert compute_accuracy(test_logits, prepared_dataset) > 0.95
    assert compute_accuracy(train_logits, prepared_dataset, "train") > 0.95


@pytest.mark.parametrize(
    ("options", "reason", "message"),
    [
        (
            {"mean": (0.0,), "std": (1.0,)},
            MISCONFIGURED,
            r"with divide: 255, mean: \[0.5\], std: \[0.5\]",
        ),
        ({"outputs_probabilities": True}, MISCONFIGURED, "set output: probabilities"),
        ({"layout": "NHWC"}, INCOMPATIBLE, "as NHWC it takes 20 channel"),
        ({"layout": "flat"}, INCOMPATIBLE, "not flat"),
        ({"has_dynamic_batch": False}, INCOMPATIBLE, "dynamic batch axis"),
        ({"classes": ("a", "b")}, INCOMPATIBLE, "classes lacks"),
        ({"file": "custom/teacher/none.onnx"}, INCOMPATIBLE, "No such file"),
    ],
)
def test_incorrect_config_is_rejected(import_teacher, options, reason, message):
    with pytest.raises(StillhouseError, match=message) as raised:
        import_teacher(**options)

    assert raised.value.reason == reason


def test_two_swapped_classes_are_detected(import_teacher, prepared_dataset):
    swapped_classes = [prepared_dataset.classes[index] for index in (3, 2, 0, 1)]

    with pytest.raises(StillhouseError, match="classes in another order") as raised:
        import_teacher(classes=(*swapped_classes, "other"), min_accuracy=0)

    assert raised.value.reason == MISCONFIGURED
