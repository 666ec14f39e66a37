import json
from dataclasses import dataclass, replace

import pytest
from support.synthetic import STUDENT_CONFIG

from stillhouse.config.training import StudentConfig
from stillhouse.evaluation.selection import SelectionScore
from stillhouse.sweep.results import TrialResult
from stillhouse.sweep.trial_cache import TrialCache

FINISHED = TrialResult(100, 7, SelectionScore(7.5, 2.0))
DIVERGED = TrialResult(100)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return TrialCache("inputs")


@pytest.mark.parametrize("result", [FINISHED, DIVERGED], ids=["finished", "diverged"])
def test_result_round_trips(cache, result):
    cache.save(STUDENT_CONFIG, result)

    assert STUDENT_CONFIG in cache
    assert cache.load(STUDENT_CONFIG) == result


def test_truncated_result_misses_the_cache(cache):
    cache.save(STUDENT_CONFIG, FINISHED)
    cache.get_path(STUDENT_CONFIG).write_text('{"vers')

    assert STUDENT_CONFIG not in cache


def test_other_settings_or_inputs_miss_the_cache(cache):
    cache.save(STUDENT_CONFIG, FINISHED)

    assert replace(STUDENT_CONFIG, temperature=3.0) not in cache
    assert STUDENT_CONFIG not in TrialCache("other inputs")


def test_key_does_not_depend_on_the_config_class_name(cache):
    @dataclass(frozen=True, kw_only=True)
    class RenamedConfig(StudentConfig):
        pass

    cache.save(StudentConfig(), FINISHED)

    assert RenamedConfig() in cache


def test_stored_keys(cache):
    cache.save(STUDENT_CONFIG, FINISHED)

    entry = json.loads(cache.get_path(STUDENT_CONFIG).read_text())

    assert set(entry) == {"version", "student", "result"}
    assert entry["result"] == {
        "status": "finished",
        "parameters": 100,
        "validation_errors": 7,
        "selection_score": 7.5,
        "selection_score_error": 2.0,
    }
