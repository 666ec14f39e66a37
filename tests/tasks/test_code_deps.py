"""dvc.yaml lists the code that can change each stage's outputs: no less, and no more.

A stage's code is the transitive closure of its imports, including those inside functions. A dep
may be a whole package, provided that the stage imports part of it.
"""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

from stillhouse.workspace import fingerprints

REPOSITORY = Path(__file__).parents[2]
STAGES = fingerprints.get_stage_definitions(fingerprints.load_yaml(REPOSITORY / "dvc.yaml"))
CODE_DEPS = fingerprints.load_code_deps()
TRAINING_STAGES = ["teacher", "soft_labels", "student"]

# Modules that cannot change a stage's outputs, with the reason. Their imports are not followed.
EXEMPT_MODULES = {
    "stillhouse/__init__.py": "lazy exports and telemetry settings",
    "stillhouse/config/loading.py": "passes on or rejects the params, whose values DVC tracks",
    "stillhouse/config/schema.py": "groups the sections; DEFAULTS_BY_SECTION covers their defaults",
    "stillhouse/config/validation.py": "passes on or rejects values from files that DVC tracks",
    "stillhouse/utils/errors.py": "a stage that raises has no outputs",
    "stillhouse/utils/logging.py": "console output",
    "stillhouse/utils/progress.py": "console output",
    "stillhouse/workspace/fingerprints.py": "hashes code for cache keys",
    "tasks/__init__.py": "the process's start time",
    "tasks/runtime/__init__.py": "exports the entry point, which only starts or fails a stage",
}
# A key that params.yaml omits takes its default from this module, unseen by DVC.
DEFAULTS_BY_SECTION = {
    "convert": "stillhouse/config/data.py",
    "data": "stillhouse/config/data.py",
    "report": "stillhouse/config/schema.py",
    "soft_labels": "stillhouse/config/training.py",
    "students": "stillhouse/config/training.py",
    "teacher": "stillhouse/config/training.py",
}
# The registry imports every format by name.
DYNAMIC_IMPORTS = {"stillhouse/data/formats/registry.py": "stillhouse/data/formats"}
# These are deps, but the formats that they import are not: files converted from a wheel must match
# the descriptor's checksums, and a download's name is discarded once the file is read.
MODULES_WITH_EXEMPT_FORMATS = {
    "stillhouse/data/sources/download.py",
    "stillhouse/data/sources/wheel.py",
}


def find_source_file(module):
    """Return the path of a module in the repository, or None for any other name."""
    path = Path(*module.replace("stillhouse.tasks", "tasks").split("."))
    for candidate in (path.with_suffix(".py"), path / "__init__.py"):
        if (REPOSITORY / candidate).is_file():
            return candidate.as_posix()
    return None


@cache
def parse_source(file):
    return ast.parse((REPOSITORY / file).read_text())


def has_code(file):
    """Return False for an __init__.py that contains only a docstring."""
    return not all(isinstance(node, ast.Expr) for node in parse_source(file).body)


@cache
def list_imported_modules(file):
    """Return each name that a file imports, with its parent packages, which Python also runs."""
    package = ".".join(Path(file).parent.parts)
    names = []
    for node in ast.walk(parse_source(file)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    modules = set()
    for name in names:
        parts = name.split(".")
        modules.update(".".join(parts[: index + 1]) for index in range(len(parts)))
    return modules


def list_imported_files(file):
    files = {find_source_file(module) for module in list_imported_modules(file)} - {None}
    if file in DYNAMIC_IMPORTS:
        paths = (REPOSITORY / DYNAMIC_IMPORTS[file]).rglob("*.py")
        files.update(path.relative_to(REPOSITORY).as_posix() for path in paths)
    return files


def list_output_affecting_imports(file):
    files = list_imported_files(file) - EXEMPT_MODULES.keys()
    if file in MODULES_WITH_EXEMPT_FORMATS:
        format_packages = ("stillhouse/data/codec/", "stillhouse/data/formats/")
        return {file for file in files if not file.startswith(format_packages)}
    return files


def compute_import_closure(stage, list_imports):
    """Return each file that the stage reaches, mapped to one file that imports it."""
    stage_module = STAGES[stage]["cmd"].split()[2]  # python -m MODULE
    importers = {find_source_file(stage_module): "dvc.yaml"}
    pending_files = list(importers)
    while pending_files:
        importer = pending_files.pop()
        for file in sorted(list_imports(importer) - importers.keys()):
            importers[file] = importer
            pending_files.append(file)
    return importers


@cache
def find_required_files(stage):
    """Return each file that can change the stage's outputs, mapped to the reason."""
    importers = compute_import_closure(stage, list_output_affecting_imports)
    required = {file: f"{importer} imports it" for file, importer in importers.items()}
    for key in STAGES[stage].get("params", []):
        section = key.partition(".")[0]
        required.setdefault(DEFAULTS_BY_SECTION[section], f"it has the defaults of {section}")
    return {file: reason for file, reason in required.items() if has_code(file)}


def is_code_dep_of(stage, file):
    return any(Path(file).is_relative_to(dep) for dep in CODE_DEPS[stage])


@pytest.mark.parametrize("stage", STAGES)
def test_all_code_that_can_change_the_outputs_is_a_dep(stage):
    required = find_required_files(stage)

    missing = {file: why for file, why in required.items() if not is_code_dep_of(stage, file)}

    assert missing == {}, f"add these files, or their packages, to the deps of {stage} in dvc.yaml"


@pytest.mark.parametrize("stage", STAGES)
def test_every_code_dep_can_change_the_outputs(stage):
    required_paths = [Path(file) for file in find_required_files(stage)]

    unused = [
        dep
        for dep in CODE_DEPS[stage]
        if not any(path.is_relative_to(dep) for path in required_paths)
    ]

    assert unused == [], f"remove these from the deps of {stage} in dvc.yaml"


@pytest.mark.parametrize("stage", STAGES)
def test_exempt_modules_are_not_deps(stage):
    candidates = EXEMPT_MODULES.keys() - find_required_files(stage).keys()

    listed = [file for file in candidates if is_code_dep_of(stage, file)]

    assert listed == []


def test_exemptions_name_existing_files():
    files = [*EXEMPT_MODULES, *DYNAMIC_IMPORTS, *MODULES_WITH_EXEMPT_FORMATS]

    missing = [file for file in files if not (REPOSITORY / file).is_file()]

    assert missing == []


@pytest.mark.parametrize("stage", STAGES)
def test_stage_imports_neither_prefect_nor_dvc(stage):
    files = compute_import_closure(stage, list_imported_files)

    importers = [file for file in files if list_imported_modules(file) & {"prefect", "dvc"}]

    assert importers == []


@pytest.mark.parametrize("stage", TRAINING_STAGES)
@pytest.mark.parametrize(
    "file",
    ["stillhouse/utils/resources.py", "tasks/runtime/device.py", "stillhouse/config/training.py"],
)
def test_editing_threads_device_or_defaults_retrains(stage, file):
    assert is_code_dep_of(stage, file)


@pytest.mark.parametrize("stage", TRAINING_STAGES)
def test_editing_the_package_of_another_stage_does_not_retrain(stage):
    packages = ("data", "evaluation", "export", "inference", "release", "report", "sweep")
    prefixes = tuple(f"stillhouse/{package}" for package in packages)

    unrelated_deps = [dep for dep in CODE_DEPS[stage] if dep.startswith(prefixes)]

    assert unrelated_deps == []


def test_editing_a_format_does_not_download_again():
    data_deps = [dep for dep in CODE_DEPS["fetch"] if dep.startswith("stillhouse/data")]

    assert data_deps == ["stillhouse/data/sources"]
