"""Each test uses a subprocess, because logging configuration is global."""

import subprocess
import sys

PRELUDE = """
import logging
from stillhouse.utils import progress
from stillhouse.utils.logging import configure_console_logging
progress.LOG_INTERVAL_SECONDS = 0
"""
EMIT_OUTPUT = """
logging.getLogger("stillhouse.data").debug("debug message")
logging.getLogger("stillhouse.data").info("info message")
logging.getLogger("httpx").info("third-party message")
with progress.track_progress("Training", 4) as report_progress:
    report_progress(1)
"""


def run_with_setup(setup_code):
    command = [sys.executable, "-c", PRELUDE + setup_code + EMIT_OUTPUT]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_library_is_silent_by_default():
    result = run_with_setup("")

    assert result.stdout == ""
    assert result.stderr == ""


def test_console_logging_writes_each_message_once_and_progress_to_stderr():
    result = run_with_setup(
        "logging.basicConfig(); configure_console_logging(); configure_console_logging()"
    )

    assert result.stdout == "info message\n"
    assert result.stderr == "Training: 25%\n"


def test_reimported_module_does_not_add_a_second_handler():
    result = run_with_setup(
        "configure_console_logging(); import importlib, stillhouse.utils.logging as module; "
        "importlib.reload(module).configure_console_logging()"
    )

    assert result.stdout == "info message\n"


def test_relayed_progress_starts_with_a_line_for_zero():
    result = run_with_setup("import os; os.environ[progress.PROGRESS_RELAY_ENV] = '1'")

    assert result.stderr.splitlines()[0] == "::progress:: 0 4 Training"


def test_console_logging_redacts_credentials():
    log_call = 'logging.getLogger("stillhouse").info("Reading %s.", "http://me:pa/ss@host/x")'

    result = run_with_setup(f"configure_console_logging(); {log_call}")

    assert result.stdout.startswith("Reading http://host/x.\n")
