"""The result of one trial."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from stillhouse.evaluation.selection import SelectionScore


@dataclass(frozen=True)
class TrialResult:
    """`validation_errors` and `selection_score` are None if the trial diverged."""

    parameter_count: int
    validation_errors: int | None = None
    selection_score: SelectionScore | None = None

    @property
    def has_failed(self) -> bool:
        return self.selection_score is None

    @property
    def status(self) -> Literal["finished", "failed"]:
        return "failed" if self.has_failed else "finished"

    def __str__(self) -> str:
        outcome = "diverged" if self.has_failed else f"{self.validation_errors} validation errors"
        return f"{self.parameter_count:,} parameters, {outcome}"

    def to_dict(self) -> dict[str, Any]:
        """Return the values under their keys in the trial cache and their columns in trials.csv."""
        score = self.selection_score
        return {
            "status": self.status,
            "parameters": self.parameter_count,
            "validation_errors": self.validation_errors,
            "selection_score": None if score is None else float(score.value),
            "selection_score_error": None if score is None else float(score.standard_error),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        if stored["status"] == "failed":
            return cls(stored["parameters"])
        score = SelectionScore(stored["selection_score"], stored["selection_score_error"])
        return cls(stored["parameters"], stored["validation_errors"], score)
