"""What a run costs besides training, with and without the fork server's preloading.

python benchmarks/startup_overhead.py [BIN_DIRECTORY_OF_ANOTHER_INSTALLATION]

The data set is 180 generated 12×12 images, and the default models train for one epoch.
"""

import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tiny import write_bar_images

REPEAT_COUNT = 3
MODELS = ("teacher", "students.tiny-cnn", "students.wide-mlp", "students.tiny-mlp")
RUN_SETTINGS = {
    "First run": [f"{model}.epochs=1" for model in MODELS],
    "Rerun of one student": ["students.tiny-mlp.learning_rate=0.03"],
    "Nothing to do": [],
}
WITHOUT_PRELOADING = (
    "import stillhouse.flows.execution.fork_server as server, stillhouse.cli; "
    "server.can_fork_stages = lambda device: False; stillhouse.cli.main()"
)


def main(other_bin_directory: str | None = None) -> None:
    commands = {
        "Stillhouse": [str(Path(sys.executable).with_name("stillhouse"))],
        "Without preloading": [sys.executable, "-Pc", WITHOUT_PRELOADING],
    }
    if other_bin_directory:
        commands["Other installation"] = [str(Path(other_bin_directory, "stillhouse").absolute())]
    seconds = defaultdict(list)
    for _ in range(REPEAT_COUNT):
        for variant, command in commands.items():
            for run_name, duration in time_runs(command).items():
                seconds[run_name, variant].append(duration)
    print(f"| Median seconds | {' | '.join(commands)} |\n|---|{'--:|' * len(commands)}")
    for run_name in RUN_SETTINGS:
        cells = (f"{statistics.median(seconds[run_name, variant]):.1f}" for variant in commands)
        print(f"| {run_name} | {' | '.join(cells)} |")


def time_runs(command: list[str]) -> dict[str, float]:
    seconds = {}
    with TemporaryDirectory() as directory:
        write_bar_images(Path(directory, "images"))
        init = [*command, "init", "workspace", "--source", "images"]
        subprocess.run(init, cwd=directory, check=True, capture_output=True)
        for run_name, settings in RUN_SETTINGS.items():
            run = [*command, "run", *(f"--set={setting}" for setting in settings)]
            start_time = time.perf_counter()
            subprocess.run(run, cwd=Path(directory, "workspace"), check=True, capture_output=True)
            seconds[run_name] = time.perf_counter() - start_time
    return seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
