"""The layout of a workspace. All paths are relative to its root."""

from pathlib import Path

PIPELINE_FILE = Path("dvc.yaml")
PARAMS_FILE = Path("params.yaml")

STATE_DIRECTORY = Path(".stillhouse")  # ignored by git and DVC
CHECKPOINT_DIRECTORY = STATE_DIRECTORY / "checkpoints"
FEATURE_CACHE_FILE = STATE_DIRECTORY / "features.db"

RAW_DIRECTORY = Path("data/raw")
PREPARED_DIRECTORY = Path("data/prepared")
SOFT_LABELS_FILE = Path("data/soft_labels.safetensors")

CUSTOM_TEACHER_DIRECTORY = Path("custom/teacher")
CUSTOM_STUDENTS_DIRECTORY = Path("custom/students")

MODELS_DIRECTORY = Path("models")
TEACHER_FILE = MODELS_DIRECTORY / "teacher.safetensors"
RELEASE_DIRECTORY = Path("release")
SWEEP_DIRECTORY = Path("sweep")

SCORES_DIRECTORY = Path("reports/scores")
RESULTS_FILE = Path("reports/results.csv")
METRICS_FILE = Path("reports/metrics.json")
PLOTS_DIRECTORY = Path("reports/plots")
PICTURES_DIRECTORY = Path("reports/pictures")
IMAGES_FILE = Path("reports/images.csv")
REPORT_FILE = Path("reports/report.html")
# Written after each release decision. They are not outputs of any DVC stage.
RELEASE_PAGE_FILE = Path("reports/release.html")
RELEASE_ERRORS_PICTURE = Path("reports/release-errors.png")
