import subprocess
import sys

# It runs in a process of its own, since it leaves thousands of environment variables behind.
RACE_SCRIPT = """
import itertools, os, threading, time
from stillhouse.flows.execution.process_group import ManagedProcessGroup

def add_variables():
    for number in itertools.count():
        os.putenv(f"V{number % 3000}", "1")
        time.sleep(0)

threading.Thread(target=add_variables, daemon=True).start()
for _ in range(50):
    with ManagedProcessGroup():
        pass
"""


def test_group_starts_while_another_thread_sets_environment_variables():
    result = subprocess.run([sys.executable, "-c", RACE_SCRIPT], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
