"""One small teacher and its soft labels, shared by the training tests. Do not mutate them."""

import pytest
from support.synthetic import SOFT_LABELS_CONFIG, TEACHER_CONFIG, make_striped_dataset

from stillhouse.training.soft_labels import generate_soft_labels
from stillhouse.training.teachers import train_teacher


@pytest.fixture(scope="session")
def striped_dataset():
    return make_striped_dataset()


@pytest.fixture(scope="session")
def teacher_fn(striped_dataset, cpu_context):
    teacher, _ = train_teacher(TEACHER_CONFIG, striped_dataset, cpu_context)
    return teacher.build_predictor(cpu_context, return_features=True)


@pytest.fixture(scope="session")
def soft_label_store(teacher_fn, striped_dataset, cpu_context):
    return generate_soft_labels(
        teacher_fn, "teacher", striped_dataset, SOFT_LABELS_CONFIG, cpu_context
    )
