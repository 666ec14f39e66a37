"""Running a command under limits on memory and CPU time, which a busy machine does not affect."""

import os
import resource
import subprocess
import sys
import tempfile
from typing import NamedTuple

ADDRESS_SPACE_BYTES = 2**32  # protects the machine; tests assert on `peak_megabytes`

_CLI_SCRIPT = "from stillhouse.cli import main; main()"
# ru_maxrss would include the memory of the test process, which the child inherits until exec.
_REPORT_PEAK_SCRIPT = """
import atexit, os, re, pathlib
def report_peak():
    status = pathlib.Path("/proc/self/status").read_text()
    pathlib.Path(os.environ["PEAK_FILE"]).write_text(re.search(r"VmHWM:\\s*(\\d+)", status)[1])
atexit.register(report_peak)
"""


class LimitedResult(NamedTuple):
    exit_status: int
    output: str  # stdout and stderr
    peak_megabytes: float  # of resident memory


def run_python_with_limits(script, *arguments, cpu_seconds=30, cwd=None):
    """Run `script` in a new interpreter, and fail if it exceeds `cpu_seconds`. Linux only."""

    def set_limits():
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))

    with tempfile.NamedTemporaryFile("r") as peak_file:
        # Each thread reserves address space, so their number must not depend on the machine.
        thread_settings = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
        result = subprocess.run(
            [sys.executable, "-c", _REPORT_PEAK_SCRIPT + script, *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, **thread_settings, "PEAK_FILE": peak_file.name},
            preexec_fn=set_limits,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode >= 0, f"killed by signal {-result.returncode}: {result.stdout}"
        return LimitedResult(result.returncode, result.stdout, int(peak_file.read()) / 1024)


def run_cli_with_limits(*arguments, **options):
    return run_python_with_limits(_CLI_SCRIPT, *arguments, **options)
