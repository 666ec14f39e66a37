"""The root of params.yaml, and its `report`, `sweep` and `task_options` sections."""

from dataclasses import dataclass, field
from typing import Any

from stillhouse.config.base import BaseConfig, InvalidFieldError, constrained_field
from stillhouse.config.data import ConvertConfig, DataConfig
from stillhouse.config.training import (
    SoftLabelsConfig,
    StudentConfig,
    TeacherConfig,
    TrainingConfig,
)


@dataclass(frozen=True, kw_only=True)
class ReportConfig(BaseConfig):
    """The `report` section, which includes the quality gate.

    Attributes:
        confidence: The confidence level of intervals.
        min_accuracy: The lowest validation accuracy that passes the gate.
        min_recall: The lowest validation recall that passes the gate: one number for every class,
            or a floor by class name (None for no floor), which the export stages shift the
            decision to meet.
        max_bytes: The size limit of the released file.
        max_multiply_adds: The released model's limit of multiply-accumulates per image.
    """

    confidence: float = constrained_field(0.95, gt=0, lt=1)
    min_accuracy: float | None = constrained_field(None, ge=0, le=1)
    min_recall: float | dict[str, float | None] | None = None
    max_bytes: int | None = constrained_field(None, gt=0)
    max_multiply_adds: int | None = constrained_field(None, gt=0)

    def __post_init__(self) -> None:
        if isinstance(self.min_recall, int | float) and not 0 <= self.min_recall <= 1:
            raise InvalidFieldError(
                "min_recall", f"got {self.min_recall:g}, but it must be from 0 to 1"
            )
        for name, floor in self.class_recall_floors.items():
            if not 0 < floor < 1:
                raise InvalidFieldError(
                    "min_recall",
                    f"got {floor:g} for {name!r}, but a class's floor must be above 0 and below 1, "
                    "as in 0.99: no number of validation images can show a recall of 1",
                )

    @property
    def class_recall_floors(self) -> dict[str, float]:
        """The floors that `min_recall` gives by class name; empty if it is one number."""
        if not isinstance(self.min_recall, dict):
            return {}
        return {name: floor for name, floor in self.min_recall.items() if floor is not None}

    @property
    def has_budget(self) -> bool:
        """Whether `max_bytes` or `max_multiply_adds` is set."""
        return bool(self.max_bytes or self.max_multiply_adds)


@dataclass(frozen=True, kw_only=True)
class SweepConfig(BaseConfig):
    """The `sweep` section: a grid search."""

    student: str  # supplies every hyperparameter that is not in `values`
    values: dict[str, tuple[Any, ...]]  # the values to try, by key of `StudentConfig`


@dataclass(frozen=True, kw_only=True)
class TaskOptions(BaseConfig):
    """Options of the Prefect task that runs a stage. None selects the flow's default.

    No stage lists them as params, so changing them invalidates no output.
    """

    retries: int | None = constrained_field(None, ge=0)
    retry_delay_seconds: float | None = constrained_field(None, ge=0)
    timeout_seconds: float | None = constrained_field(None, gt=0)
    retry_refused_input: bool | None = None  # also retry a stage that rejected its input


@dataclass(frozen=True, kw_only=True)
class PipelineConfig(BaseConfig):
    """The whole of params.yaml."""

    data: DataConfig
    convert: dict[str, ConvertConfig]
    teacher: TeacherConfig
    soft_labels: SoftLabelsConfig
    students: dict[str, StudentConfig]
    report: ReportConfig
    sweep: SweepConfig | None = None
    # Keyed by a stage (`fetch`, `student@tiny-cnn`) or by a `foreach` group (`student`).
    task_options: dict[str, TaskOptions] = field(default_factory=dict)

    @property
    def training_configs(self) -> dict[str, TrainingConfig]:
        """The config of each trained model, by its dotted key: `teacher` or `students.NAME`."""
        configs: dict[str, TrainingConfig] = {}
        if not self.teacher.onnx:
            configs["teacher"] = self.teacher
        for name, student in self.students.items():
            configs[f"students.{name}"] = student
        return configs
