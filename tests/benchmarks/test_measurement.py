"""How `run_benchmarks` reports results and failures."""

import runpy
from pathlib import Path

import pytest

MEASUREMENT = runpy.run_path(Path(__file__).parents[2] / "benchmarks/measurement.py")
BenchmarkResult = MEASUREMENT["BenchmarkResult"]
run_benchmarks = MEASUREMENT["run_benchmarks"]


def measure_successfully():
    yield BenchmarkResult("complete", 2.0, "other tool", 5.0)


def measure_then_fail():
    yield BenchmarkResult("partial", 1.0)
    raise RuntimeError("out of memory")


BENCHMARKS = {"failing": measure_then_fail, "passing": measure_successfully}


def test_only_the_named_benchmarks_run(capsys):
    run_benchmarks(BENCHMARKS, ["passing"])

    rows = capsys.readouterr().out.splitlines()[2:]
    assert rows == ["| complete | 2 s | other tool | 5 s | 2.5× |  |"]


def test_failure_keeps_the_other_results_and_fails_the_process(capsys):
    with pytest.raises(SystemExit, match="failing"):
        run_benchmarks(BENCHMARKS)

    output = capsys.readouterr()
    assert "| partial |" in output.out
    assert "| complete |" in output.out
    assert "out of memory" in output.err


def test_unknown_name_is_rejected_before_any_benchmark_runs(capsys):
    with pytest.raises(SystemExit, match="misspelled"):
        run_benchmarks(BENCHMARKS, ["passing", "misspelled"])

    assert capsys.readouterr().out == ""
