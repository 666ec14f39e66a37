import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support.synthetic import FULL_AUGMENTATION, STUDENT_CONFIG, make_striped_dataset

from stillhouse.models.architectures import build_network
from stillhouse.models.classifier import Classifier
from stillhouse.models.inference import map_in_threads, run_inference
from stillhouse.training.augmentation import AugmentationParams
from stillhouse.training.builders import build_model_spec


@pytest.fixture
def two_threads():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


def make_memory_limited_model(max_batch_size):
    def flatten_batch(batch):
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError
        return batch.flatten(1)

    return flatten_batch


def test_out_of_memory_reduces_the_batch_size(cpu_context):
    images = torch.arange(20, dtype=torch.uint8).view(20, 1, 1, 1)

    outputs = run_inference(make_memory_limited_model(3), images, cpu_context, thread_safe=True)

    assert outputs.flatten().tolist() == list(range(20))


def test_out_of_memory_at_batch_size_one_is_raised(cpu_context):
    images = torch.zeros(20, 1, 1, 1, dtype=torch.uint8)

    with pytest.raises(torch.OutOfMemoryError):
        run_inference(make_memory_limited_model(0), images, cpu_context, thread_safe=True)


def test_each_item_runs_with_one_intra_op_thread(two_threads, cpu_context):
    results = map_in_threads(lambda item: (item, torch.get_num_threads()), range(5), cpu_context)

    assert results == [(item, 1) for item in range(5)]


def test_thread_count_is_restored_after_an_error(two_threads, cpu_context):
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda item: 1 / item, range(5), cpu_context)

    with ThreadPoolExecutor(1) as executor:
        count_in_new_thread = executor.submit(torch.get_num_threads).result()
    assert torch.get_num_threads() == count_in_new_thread == 2


def test_augmented_logits_do_not_depend_on_the_thread_count(two_threads, cpu_context):
    dataset = make_striped_dataset((9000, 10, 10, 0))
    images = torch.from_numpy(dataset["train"].images)
    model_spec = build_model_spec(replace(STUDENT_CONFIG, architecture="cnn"), dataset, Path())
    predict = Classifier(model_spec, [build_network(model_spec)]).build_predictor(cpu_context)
    augmentation = AugmentationParams.sample(FULL_AUGMENTATION, 1, 9000, 0)

    two_thread_logits = predict(augmentation.render(1, images, cpu_context))
    torch.set_num_threads(1)
    one_thread_logits = predict(augmentation.render(1, images, cpu_context))

    np.testing.assert_array_equal(two_thread_logits, one_thread_logits)


def test_model_that_is_not_thread_safe_runs_on_the_calling_thread(two_threads, cpu_context):
    def get_thread_id(batch):
        return torch.tensor([threading.get_ident()])

    images = torch.zeros(4, 512, 512, 1)

    thread_ids = run_inference(get_thread_id, images, cpu_context, thread_safe=False)

    assert thread_ids.tolist() == [threading.get_ident()] * 4
