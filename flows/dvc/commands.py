"""Recognising and running the command of a stage."""

import os
import re
import runpy
import subprocess
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

_MODULE_COMMAND = re.compile(
    r"python -m (?P<module>(?P<package>stillhouse\.)?tasks\.(?P<name>\w+))"
    r"(?P<arguments>(?: [\w.+-]+)*)",
    re.ASCII,
)


def is_builtin_command(command: str) -> bool:
    """Return whether `command` starts one of Stillhouse's stage modules, alone or in a chain."""
    return any(map(_is_builtin_module, _MODULE_COMMAND.finditer(command)))


def can_fork(command: str) -> bool:
    """Return whether `command` is only a call of a Stillhouse stage, which needs no shell."""
    match = _MODULE_COMMAND.fullmatch(command)
    return match is not None and _is_builtin_module(match)


def _is_builtin_module(match: re.Match[str]) -> bool:
    # Outside a checkout of Stillhouse, a top-level package named `tasks` is the user's own.
    is_builtin_package = bool(match["package"]) or Path("tasks/runtime").is_dir()
    return is_builtin_package and find_spec(f"stillhouse.tasks.{match['name']}") is not None


def run_forked(command: str, directory: str, environment: dict[str, str]) -> int:
    """Run a command for which `can_fork` holds in a fork of this process; return its exit status.

    The fork shares this process's imported libraries, which saves seconds for each stage.
    """
    match = _MODULE_COMMAND.fullmatch(command)
    assert match
    pid = os.fork()
    if pid == 0:
        os._exit(_run_module(match["module"], match["arguments"].split(), directory, environment))
    _, wait_status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(wait_status)


def _run_module(
    module: str, arguments: list[str], directory: str, environment: dict[str, str]
) -> int:
    """Do what `python -m module` does."""
    try:
        os.chdir(directory)
        os.environ.update(environment)
        # Stillhouse's modules are imported again, so that the stage runs the code that DVC hashes.
        for name in list(sys.modules):
            if name.partition(".")[0] == "stillhouse":
                del sys.modules[name]
        if not environment.get("PYTHONSAFEPATH"):
            sys.path.insert(0, directory)
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as exit_request:
        if not isinstance(exit_request.code, str):
            return exit_request.code or 0
        print(exit_request.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def find_working_shell() -> str:
    """Return $SHELL, in which DVC runs commands, or /bin/sh if it is a shell like `nologin`."""
    shell = os.environ.get("SHELL") or "/bin/sh"
    try:
        subprocess.run([shell, "-c", "exit 0"], check=True, capture_output=True, timeout=10)
    except OSError, subprocess.SubprocessError:
        return "/bin/sh"
    return shell
