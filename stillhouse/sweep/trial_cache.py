"""The results of finished trials, stored under a hash of everything that they depend on."""

import json
from dataclasses import asdict
from pathlib import Path

from stillhouse.config.training import StudentConfig
from stillhouse.evaluation import metrics, selection
from stillhouse.sweep.results import TrialResult
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.hashing import compute_cache_key

FORMAT_VERSION = 1
KEY_LENGTH = 20  # hexadecimal digits in a file name


class TrialCache:
    def __init__(self, inputs_key: str) -> None:
        """`inputs_key` is a hash of the soft labels and the training code."""
        # A result holds a selection score, so it also depends on the code that computes one.
        scoring_code = [Path(metrics.__file__), Path(selection.__file__)]
        self._inputs_key = compute_cache_key(FORMAT_VERSION, inputs_key, scoring_code)

    def __contains__(self, trial: StudentConfig) -> bool:
        try:
            self.load(trial)
        except FileNotFoundError, ValueError:  # a truncated result is computed again
            return False
        return True

    def get_path(self, trial: StudentConfig) -> Path:
        key = compute_cache_key(self._inputs_key, trial)
        return paths.SWEEP_DIRECTORY / "trials" / f"{key[:KEY_LENGTH]}.json"

    def save(self, trial: StudentConfig, result: TrialResult) -> None:
        # "student" is never read back. It shows the trial as an entry of params.yaml.
        entry = {"version": FORMAT_VERSION, "student": asdict(trial), "result": result.to_dict()}
        write_bytes_atomically(self.get_path(trial), json.dumps(entry).encode())

    def load(self, trial: StudentConfig) -> TrialResult:
        entry = json.loads(self.get_path(trial).read_text())
        return TrialResult.from_dict(entry["result"])
