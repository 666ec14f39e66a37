from dataclasses import replace

import numpy as np
import pytest
import torch

from stillhouse.artifacts.predictions import get_predictions_path, load_predictions
from stillhouse.config.training import AugmentationConfig
from stillhouse.evaluation.image_table import (
    build_image_table,
    list_unchecked_classes,
    select_suspected_errors,
)
from stillhouse.training.teachers import train_teacher


def test_label_errors_rank_first_even_if_the_teacher_memorized_them(
    prepared_dataset, small_config, cpu_context
):
    labels = prepared_dataset.samples.labels
    mislabelled_indices = prepared_dataset.get_indices("train")[:5]
    labels[mislabelled_indices] = (labels[mislabelled_indices] + 2) % 4
    overfitting_config = replace(
        small_config.teacher,
        architecture="mlp",
        widths=(64,),
        epochs=6,
        augment=AugmentationConfig(rotate=0, scale=0, shift=0),
    )
    teacher, (predictions,) = train_teacher(overfitting_config, prepared_dataset, cpu_context)
    logits = teacher.build_predictor(cpu_context)(torch.tensor(prepared_dataset.samples.images))

    table = build_image_table(prepared_dataset, predictions, logits)

    assert (logits[mislabelled_indices].argmax(1) == labels[mislabelled_indices]).all()
    assert set(table.index[:8]) >= set(mislabelled_indices)


def test_copies_column_names_the_near_duplicates(prepared_dataset):
    paired_dataset = replace(prepared_dataset, duplicate_group_ids=np.arange(1000) // 2)
    teacher = load_predictions(get_predictions_path("teacher"))[0]

    table = build_image_table(paired_dataset, teacher, np.zeros((1000, 4)))

    assert table.copies[3] == "image-2"


@pytest.fixture
def build_rare_class_table(prepared_dataset):
    """Return a function that builds the table for 19 images of class 3 among 981 of others.

    Its argument is the teacher's probability for each rare label; the rest goes to class 0. The
    teacher is right about every other image, and image 999 has a wrong label.
    """
    labels = prepared_dataset.samples.labels
    labels[:] = np.arange(1000) % 3
    labels[:19] = 3
    teacher = load_predictions(get_predictions_path("teacher"))[0]
    teacher = replace(teacher, temperature=1.0, label_error_scores=np.empty(0))

    def build_table(rare_probabilities):
        probabilities = np.eye(4)[labels]
        probabilities[999] = np.eye(4)[1]
        probabilities[:19, 3] = rare_probabilities
        probabilities[:19, 0] = 1 - probabilities[:19, 3]
        return build_image_table(prepared_dataset, teacher, np.log(probabilities + 1e-4))

    return build_table


def test_rare_class_that_the_model_misses_is_unchecked_and_not_accused(
    prepared_dataset, build_rare_class_table
):
    table = build_rare_class_table([0.001] * 17 + [0.9] * 2)

    assert select_suspected_errors(table).index.tolist() == [999]
    assert list_unchecked_classes(table) == [prepared_dataset.classes[3]]


def test_rare_label_is_accused_only_beyond_the_class_size_ratio(build_rare_class_table):
    table = build_rare_class_table([0.001] + [0.1] * 6 + [0.9] * 12)

    assert select_suspected_errors(table).index.tolist() == [999, 0]
    assert list_unchecked_classes(table) == []
