"""Compares the GPU with the CPU. It uses unittest, so that `make gpu-test` runs on a bare host."""

import os
import unittest
from contextlib import chdir
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
from scipy.special import softmax
from support.synthetic import (
    FULL_AUGMENTATION,
    STUDENT_CONFIG,
    TEACHER_CONFIG,
    compute_accuracy,
    make_striped_dataset,
)

from stillhouse.config.training import (
    AugmentationConfig,
    SoftLabelsConfig,
    StudentConfig,
    TeacherConfig,
)
from stillhouse.models.devices import DeviceContext, resolve_device
from stillhouse.training.augmentation import AugmentationParams
from stillhouse.training.losses import LOSSES
from stillhouse.training.soft_labels import generate_soft_labels
from stillhouse.training.students import train_student
from stillhouse.training.teachers import train_teacher

# STILLHOUSE_TEST_DEVICE=cpu checks these tests themselves on a machine without a GPU.
DEVICE_NAME = os.environ.get("STILLHOUSE_TEST_DEVICE", "cuda")
CPU = DeviceContext(torch.device("cpu"))
DATASET = make_striped_dataset((2000, 500, 500, 0), (28, 28, 1), class_count=7)
SOFT_LABELS_CONFIG = SoftLabelsConfig(views=1, augment=FULL_AUGMENTATION)

requires_gpu = unittest.skipIf(
    DEVICE_NAME == "cuda" and not torch.cuda.is_available(), "needs a CUDA GPU"
)


@requires_gpu
class BuiltInArchitectureTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.gpu = resolve_device(DEVICE_NAME)
        cls.teacher, (cls.cpu_predictions,) = train_teacher(TEACHER_CONFIG, DATASET, CPU)

    def generate_store(self, device_context, return_features=False):
        teacher_fn = self.teacher.build_predictor(device_context, return_features=return_features)
        return generate_soft_labels(
            teacher_fn, "teacher", DATASET, SOFT_LABELS_CONFIG, device_context
        )

    def test_float32_logits_match_the_cpu(self):
        predict_fn = self.teacher.build_predictor(DeviceContext(self.gpu.device))

        logits = predict_fn(torch.tensor(DATASET["test"].images))

        np.testing.assert_allclose(logits, self.cpu_predictions.test_logits, atol=1e-3)

    def test_rendered_views_match_the_cpu(self):
        images = DATASET.samples.images
        augmentation = AugmentationParams.sample(FULL_AUGMENTATION, 1, len(images), seed=0)

        cpu_view = augmentation.render(1, CPU.cache_on_device(images), CPU)
        gpu_view = augmentation.render(1, self.gpu.cache_on_device(images), self.gpu)

        differences = (cpu_view.int() - gpu_view.cpu().int()).abs()
        self.assertLessEqual(differences.max(), 1)
        self.assertLess((differences > 0).float().mean(), 0.01)

    def test_soft_labels_match_the_cpu(self):
        cpu_store = self.generate_store(CPU)
        gpu_store = self.generate_store(self.gpu)

        self.assertTrue(gpu_store.metadata["device"].startswith(self.gpu.device.type))
        np.testing.assert_array_equal(cpu_store.arrays["codes"], gpu_store.arrays["codes"])
        for name in ("plain", "logits"):
            cpu_probs = softmax(cpu_store.arrays[name].astype(np.float32) / 3, axis=-1)
            gpu_probs = softmax(gpu_store.arrays[name].astype(np.float32) / 3, axis=-1)
            self.assertLess(np.abs(cpu_probs - gpu_probs).max(), 0.03)

    def test_teacher_training_is_accurate_and_deterministic(self):
        cpu_accuracy = compute_accuracy(self.cpu_predictions.test_logits, DATASET)

        _, (first,) = train_teacher(TEACHER_CONFIG, DATASET, self.gpu)
        _, (second,) = train_teacher(TEACHER_CONFIG, DATASET, self.gpu)

        self.assertGreater(compute_accuracy(first.test_logits, DATASET), cpu_accuracy - 0.03)
        np.testing.assert_array_equal(first.test_logits, second.test_logits)

    def test_soft_labels_from_one_device_train_a_student_on_the_other(self):
        config = replace(STUDENT_CONFIG, hard_weight=0)
        for teacher_context, student_context in ((CPU, self.gpu), (self.gpu, CPU)):
            store = self.generate_store(teacher_context)

            (_, student), _ = train_student("student", config, DATASET, store, student_context)

            self.assertGreater(compute_accuracy(student.test_logits, DATASET), 0.9)

    def test_stacked_cnns_learn_from_each_loss(self):
        store = self.generate_store(self.gpu)
        config = replace(STUDENT_CONFIG, architecture="cnn", widths=(5, 8), seeds=(0, 1))
        for loss in LOSSES:
            results = train_student("student", replace(config, loss=loss), DATASET, store, self.gpu)

            for _, predictions in results:
                self.assertGreater(compute_accuracy(predictions.test_logits, DATASET), 0.9)

    def test_streamed_and_resident_data_give_the_same_predictions(self):
        def distill_and_predict():
            store = self.generate_store(self.gpu)
            (_, student), _ = train_student("student", STUDENT_CONFIG, DATASET, store, self.gpu)
            return student.test_logits.argmax(1)

        resident_predictions = distill_and_predict()
        with mock.patch.object(DeviceContext, "has_free_memory", return_value=False):
            streamed_predictions = distill_and_predict()

        self.assertGreater((streamed_predictions == resident_predictions).mean(), 0.98)

    def test_student_learns_with_the_feature_loss(self):
        store = self.generate_store(self.gpu, return_features=True)
        config = replace(STUDENT_CONFIG, feature_weight=3)

        (_, student), _ = train_student("student", config, DATASET, store, self.gpu)

        self.assertGreater(compute_accuracy(student.test_logits, DATASET), 0.9)


@requires_gpu
@unittest.skipUnless(find_spec("timm"), "needs timm")
class FrozenLayersTest(unittest.TestCase):
    """Uses random weights from a file, because a GPU host may be offline."""

    @classmethod
    def setUpClass(cls):
        import timm
        from safetensors.torch import save_file

        cls.enterClassContext(chdir(cls.enterClassContext(TemporaryDirectory())))
        torch.manual_seed(0)
        for directory in (Path("custom/teacher"), Path("custom/students")):
            directory.mkdir(parents=True)
            state_dict = timm.create_model("test_resnet").state_dict()
            save_file(state_dict, directory / "random.safetensors")

        cls.gpu = resolve_device(DEVICE_NAME)
        cls.dataset = make_striped_dataset((400, 100, 100, 0), (32, 32, 3))
        cls.shared_settings = {
            "architecture": "timm:test_resnet",
            "epochs": 1,
            "learning_rate": 0.01,
            "augment": AugmentationConfig(rotate=0, scale=0, crop=0.1),
        }
        config = TeacherConfig(
            **cls.shared_settings,
            weights="custom/teacher/random.safetensors",
            frozen="all",
            widths=(64,),
            views=1,
        )
        cls.teacher, _ = train_teacher(config, cls.dataset, cls.gpu)

    def test_frozen_backbone_predictions_match_the_cpu(self):
        images = torch.tensor(self.dataset["test"].images)

        cpu_predictions = self.teacher.build_predictor(CPU)(images).argmax(1)
        gpu_predictions = self.teacher.build_predictor(self.gpu)(images).argmax(1)

        self.assertGreater((cpu_predictions == gpu_predictions).mean(), 0.9)

    def test_partially_frozen_student_learns_from_a_frozen_backbone(self):
        store = generate_soft_labels(
            self.teacher.build_predictor(self.gpu, return_features=True),
            "teacher",
            self.dataset,
            SoftLabelsConfig(views=1, augment=self.shared_settings["augment"]),
            self.gpu,
            is_frozen_backbone=True,
        )
        config = StudentConfig(
            **self.shared_settings,
            weights="custom/students/random.safetensors",
            frozen="maxpool",
            feature_weight=1,
            hard_weight=1,
        )

        results = train_student("student", config, self.dataset, store, self.gpu)

        for _, predictions in results:
            self.assertGreater(compute_accuracy(predictions.test_logits, self.dataset), 0.9)
