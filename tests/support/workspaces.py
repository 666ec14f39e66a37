"""Workspaces for tests, driven through the real commands."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from stillhouse.config import editing
from stillhouse.workspace.creation import create_workspace

REPOSITORY = Path(__file__).parents[2]
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # on a busy machine, spinning threads slow torch severalfold
}

# A stage that uses the real runtime, and copies its deps and one param to out/NAME. It blocks while
# control/NAME exists, and then executes control/NAME.py if that exists.
STUB_SCRIPT = """
import os, time
from pathlib import Path
from stillhouse.tasks.runtime import run_stage
from stillhouse.utils.progress import track_progress

def run(config, name, *deps):
    with open("calls", "a") as calls:
        print(name, file=calls)
    print(f"{name} says hello")
    Path("out").mkdir(exist_ok=True)
    Path("out", name).write_text("partial")
    text = "".join(Path(dep).read_text() for dep in deps if Path(dep).is_file())
    if Path("control", name).exists():
        Path("control", f"{name}.pid").write_text(str(os.getpid()))
        with track_progress("blocking", 10) as advance:
            while Path("control", name).exists():
                advance(4)
                time.sleep(0.05)
    if Path("control", f"{name}.py").exists():
        exec(Path("control", f"{name}.py").read_text())
    Path("out", name).write_text(text + (str(config.teacher.epochs) if name == "left" else ""))

run_stage(run, list_mutable_deps=lambda config: ["inbox"])
"""
STUB_PIPELINE = """
stages:
  first:
    cmd: python stub.py first input inbox
    deps: [input, inbox]
    outs: [out/first]
  left:
    cmd: python stub.py left out/first extra
    deps: [out/first, extra]
    params: [teacher.epochs]
    outs: [out/left]
  right:
    cmd: python stub.py right out/first
    deps: [out/first]
    outs: [out/right]
  last:
    cmd: cat out/left out/right note > out/last
    deps: [out/left, out/right, note]
    outs: [out/last]
"""


def wait_until(condition, timeout=90):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout} s"
        time.sleep(0.1)
    return result


class Workspace:
    def __init__(self, root, env=None, python=sys.executable):
        self.root = root
        self.bin_directory = Path(python).parent
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PREFECT", "DVC_"))
        }
        self.env = {**inherited, **ENVIRONMENT, **(env or {})}
        self._processes = []

    def __truediv__(self, name):
        return self.root / name

    def start(self, program, *args, env=None):
        """DVC needs the venv on PATH. `stillhouse` must work without it."""
        venv_path = str(self.bin_directory)
        search_path = [] if program == "stillhouse" else [venv_path]
        search_path += [directory for directory in os.get_exec_path() if directory != venv_path]
        log_file = self.root.with_name(f"{self.root.name}-{len(self._processes)}.log")
        with log_file.open("w") as log:
            process = subprocess.Popen(
                [program if program == "git" else self.bin_directory / program, *map(str, args)],
                cwd=self.root,
                env={**self.env, "PATH": os.pathsep.join(search_path), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # If pytest runs in the background, SIGINT is ignored, and children inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        process.read_output = log_file.read_text
        self._processes.append(process)
        return process

    def call(self, program, *args, should_fail=False, env=None):
        process = self.start(program, *args, env=env)
        exit_status = process.wait(400)
        assert bool(exit_status) == should_fail, process.read_output()
        return process.read_output()

    def run(self, *args, **options):
        return self.call("stillhouse", "run", *args, **options)

    def dvc(self, *args, **options):
        return self.call("dvc", *args, **options)

    def git(self, *args):
        return self.call("git", "-c", "user.name=Test", "-c", "user.email=test@localhost", *args)

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-m", "Test", "--allow-empty")

    def is_up_to_date(self):
        return self.dvc("status", "--json").strip() == "{}"

    def read_lock_file(self):
        return YAML(typ="safe").load(self / "dvc.lock")["stages"]

    def replace_text(self, name, old, new):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new, 1))

    def pop_stage_calls(self):
        """Return the stub stages that ran since the previous call, sorted."""
        calls = (self / "calls").read_text().split()
        (self / "calls").write_text("")
        return sorted(calls)

    def block_stage(self, stage):
        (self / f"control/{stage}.pid").unlink(missing_ok=True)
        (self / f"control/{stage}").touch()

    def wait_until_blocked(self, stage):
        """Return the process ID of the blocked stage."""
        pid_file = self / f"control/{stage}.pid"
        return int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))

    def unblock_stage(self, stage):
        (self / f"control/{stage}").unlink()

    def inject_code(self, stage, code):
        """Make a stub stage execute `code` before it writes its output."""
        (self / f"control/{stage}.py").write_text(code)

    def list_processes(self):
        """Return the processes whose working directory is inside the workspace."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.root) and process.pid != os.getpid():
                    processes.append(process)
        return processes

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def create_stub_workspace(root, env=None):
    create_workspace(root)
    for directory in ("control", "inbox"):
        (root / directory).mkdir()
    files = {"stub.py": STUB_SCRIPT, "dvc.yaml": STUB_PIPELINE, "input": "a", "inbox/one": "1"}
    for name, text in {**files, "extra": "", "note": "", "calls": ""}.items():
        (root / name).write_text(text)
    params_file = root / "params.yaml"
    params_file.write_text(
        editing.merge_into_yaml(params_file.read_text(), [{"teacher": {"epochs": 6}}])
    )
    return Workspace(root, env)


def parse_stage_statuses(output):
    """Return each stage's final status in the output of `stillhouse run`."""
    pattern = r"^(\S+) +(done|cached|failed|stopped)(?: in [\d.]+ s)?$"
    return dict(re.findall(pattern, output, re.MULTILINE))


def parse_executed_stages(output):
    return {stage for stage, status in parse_stage_statuses(output).items() if status == "done"}


def copy_checkout(root):
    """Copy the working tree, without ignored files, images, tests and the records of a run."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    excluded_prefixes = ("docs/images", "tests/", "dvc.lock", "release.dvc")
    for name in subprocess.check_output(command, cwd=REPOSITORY, text=True).split("\0"):
        if (REPOSITORY / name).is_file() and not name.startswith(excluded_prefixes):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, root / name)
    return root
