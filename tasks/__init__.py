"""One module for each stage of dvc.yaml. `runtime` is their shared entry point."""

import time

# Taken before a stage imports its code: a source file modified later may differ from what runs.
PROCESS_START_NS = time.time_ns()
