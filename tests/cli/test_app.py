"""The top-level `stillhouse` command."""

import subprocess
import sys
from importlib.metadata import version

import pytest

SLOW_IMPORTS = {"dvc", "numpy", "onnxruntime", "pandas", "prefect", "pydantic", "torch"}


def run_cli(*arguments, python_options=()):
    script = "from stillhouse.cli import main; main()"
    command = [sys.executable, *python_options, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_version_prints_the_installed_version():
    result = run_cli("--version")

    assert result.returncode == 0
    assert result.stdout == f"stillhouse {version('stillhouse')}\n"


@pytest.mark.parametrize("option", ["--version", "--help"])
def test_option_imports_no_slow_library(option):
    result = run_cli(option, python_options=["-X", "importtime"])

    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported_modules
    assert imported_modules & SLOW_IMPORTS == set()


def test_user_error_exits_with_one_line():
    result = run_cli("manual", "no-such-page")

    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert "no-such-page" in result.stderr
    assert len(result.stderr.splitlines()) == 1
