import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.synthetic import FULL_AUGMENTATION, STUDENT_CONFIG
from torch.overrides import TorchFunctionMode

from stillhouse.config.training import SoftLabelsConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext, resolve_device
from stillhouse.training.batches import StepSchedule
from stillhouse.training.builders import build_model_spec, build_supervised_members
from stillhouse.training.losses import LOSSES
from stillhouse.training.soft_labels import generate_soft_labels
from stillhouse.training.stacked_model import StackedModel
from stillhouse.training.students import build_distilled_members, build_transfer_loader
from stillhouse.training.trainer import Trainer
from stillhouse.utils.errors import StillhouseError

CNN_CONFIG = replace(STUDENT_CONFIG, architecture="cnn", widths=(5, 7))
BUILT_IN_CONFIGS = [pytest.param(STUDENT_CONFIG, id="mlp"), pytest.param(CNN_CONFIG, id="cnn")]


class SingleDeviceMode(TorchFunctionMode):
    """Fails an operation whose operands are on two devices. As on CUDA, scalars are exempt."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operands = []
        for argument in (*args, *kwargs.values()):
            operands += argument if isinstance(argument, list | tuple) else [argument]
        devices = {tensor.device for tensor in operands if torch.is_tensor(tensor) and tensor.ndim}
        assert len(devices) <= 1, f"{function} has operands on {devices}"
        return function(*args, **kwargs)


@pytest.fixture(scope="module")
def fully_augmented_store(teacher_fn, striped_dataset, cpu_context):
    config = SoftLabelsConfig(views=1, augment=FULL_AUGMENTATION)
    return generate_soft_labels(teacher_fn, "teacher", striped_dataset, config, cpu_context)


@pytest.mark.parametrize("config", BUILT_IN_CONFIGS)
def test_stacked_logits_equal_those_of_the_extracted_members(config, striped_dataset, cpu_context):
    model_spec = build_model_spec(config, striped_dataset, Path())
    stacked = StackedModel(model_spec, [0, 1, 2], cpu_context)
    images = torch.from_numpy(striped_dataset.samples.images[:32])

    training_logits = stacked(images)
    stacked.template.eval()
    eval_logits = stacked(images)

    for index in range(3):
        member = Classifier(model_spec, [stacked.extract_member(index)])
        member_logits = member(images).detach()
        predictor_logits = member.build_predictor(cpu_context)(images)
        member_training_logits = member.train()(images)
        torch.testing.assert_close(eval_logits[index].T, member_logits)
        torch.testing.assert_close(predictor_logits, member_logits.numpy())
        torch.testing.assert_close(training_logits[index].T, member_training_logits)


@pytest.mark.parametrize("image_count", [2, 130, 255, 500, 8191, 8193])
def test_epoch_of_a_small_dataset_has_the_minimum_steps_and_images(image_count):
    schedule = StepSchedule.from_epochs(1, 512, image_count)

    assert schedule.step_count >= 64
    assert schedule.step_count * schedule.batch_size > 8000


def test_single_device_mode_detects_mixed_devices():
    with SingleDeviceMode(), pytest.raises(AssertionError, match="operands on"):
        torch.cat([torch.ones(2), torch.ones(2, device="meta")])


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("config", BUILT_IN_CONFIGS)
def test_step_stays_on_one_device_and_never_synchronizes(
    config, is_streamed, fully_augmented_store, striped_dataset, monkeypatch
):
    """A meta tensor has no values, so any read by the host raises an error."""
    config = replace(config, feature_weight=1)
    model_spec = build_model_spec(config, striped_dataset, Path())
    loader = build_transfer_loader(config, striped_dataset, fully_augmented_store)
    if is_streamed:  # a streamed view is copied to the host, which a meta tensor cannot be
        loader = replace(loader, max_view_index=0)
    members = [build_distilled_members(replace(config, loss=loss))[0] for loss in LOSSES]
    members += build_supervised_members(config)
    meta_context = DeviceContext(torch.device("meta"))
    monkeypatch.setattr(DeviceContext, "has_free_memory", lambda *_: not is_streamed)
    model = StackedModel(model_spec, [0] * len(members), meta_context)
    trainer = Trainer(model, members, step_count=1, teacher_feature_count=32)

    batch = next(loader.iter_batches(meta_context, model_spec.input_shape))
    with SingleDeviceMode():
        losses = trainer.step(batch, 1, 0.5)

    assert {tensor.device.type for tensor in (*batch, *trainer.state)} == {"meta"}
    assert losses.shape == (len(LOSSES) + 1,)


@pytest.mark.parametrize("name", ["cuda:99", "tpu", "cuda"])
def test_unavailable_device_is_an_error(name):
    if name == "cuda" and torch.cuda.is_available():
        pytest.skip("CUDA is available")

    with pytest.raises(StillhouseError, match=f"'{name}'") as error:
        resolve_device(name)

    assert error.value.reason == "device_unavailable"


def test_training_imports_only_the_packages_of_a_bare_gpu_host():
    absent = "prefect dvc pydantic rich pandas ruamel typer onnx onnxruntime matplotlib"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "from stillhouse.training import soft_labels, students, teachers\n"
        "from stillhouse.sweep import trials"
    )

    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
