"""The entries that the prepare stage writes to data/prepared."""

import numpy as np
import pytest
from support.preparation import run_data_stages

from stillhouse.artifacts.prepared import ENTRY_NAMES
from stillhouse.utils.paths import PREPARED_DIRECTORY


@pytest.fixture(autouse=True)
def source_images(add_images):
    add_images("images/a", range(20))
    add_images("images/b", range(20, 40))


def test_stage_writes_exactly_the_declared_entries():
    run_data_stages()

    assert {path.name for path in PREPARED_DIRECTORY.iterdir()} == set(ENTRY_NAMES)


def test_other_files_in_the_output_directory_are_kept():
    PREPARED_DIRECTORY.mkdir(parents=True)
    (PREPARED_DIRECTORY / "notes.txt").write_text("mine")

    run_data_stages()

    assert (PREPARED_DIRECTORY / "notes.txt").read_text() == "mine"


def test_images_have_distinct_group_keys_without_a_group_setting():
    dataset = run_data_stages()

    assert len(set(dataset.get_group_keys(np.arange(40)))) == 40
