"""The stored release record, and the key that tells whether its decision is current."""

import hashlib
import json
import subprocess
import sys
from dataclasses import asdict, make_dataclass, replace

import pytest

from stillhouse.config.loading import load_config
from stillhouse.release import registry
from stillhouse.release.decision_key import compute_decision_key, is_decision_current
from stillhouse.release.history import encode_history
from stillhouse.release.registry import ReleaseRecord
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.hashing import compute_sha256

pytestmark = pytest.mark.parametrize("legacy_workspace", ["0.2.0"], indirect=True)


@pytest.fixture
def config(legacy_workspace):
    return load_config()


@pytest.fixture
def legacy_record(legacy_workspace):
    return registry.load_release_record()


def write_gate_failure(message, reason_code="over_budget"):
    metrics = json.loads(paths.METRICS_FILE.read_text())
    metrics["refused"] = {"file": "tiny-mlp.onnx", "reason": message, "reason_codes": [reason_code]}
    paths.METRICS_FILE.write_text(json.dumps(metrics))


def test_record_keeps_the_stored_keys_and_adds_those_of_version_3(legacy_record):
    stored = json.loads(registry.RECORD_FILE.read_text())
    new_values = {
        "version": 3,
        "reason_code": "",
        "has_training_record": True,
        "summary_version": 0,
        "card_sha256": "",
    }

    content = registry.encode_release_record(legacy_record)

    assert json.loads(content) == stored | new_values


def test_record_round_trips(legacy_record):
    record = replace(legacy_record, is_pinned=True, reason_code="pinned", has_training_record=False)

    content = registry.encode_release_record(record)

    assert registry.parse_release_record(content) == record


def test_history_appends_its_new_columns_to_each_stored_line(legacy_workspace):
    header, *lines = registry.HISTORY_FILE.read_text().splitlines()

    new_header, *new_lines = encode_history(registry.load_history()).decode().splitlines()

    assert new_header == f"{header},has_training_record,change"
    assert new_lines == [f"{line},," for line in lines]


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        ("", "corrupt_release_record"),
        ("[]", "corrupt_release_record"),
        ('{"version": 2}', "corrupt_release_record"),
        ('{"version": 4}', "unsupported_version"),
    ],
)
def test_unreadable_record_is_rejected(legacy_workspace, content, expected_reason):
    registry.RECORD_FILE.write_text(content)

    with pytest.raises(StillhouseError, match=r"release\.json") as error:
        registry.load_release_record()

    assert error.value.reason == expected_reason


def test_legacy_decision_is_current_while_its_inputs_are_unchanged(legacy_record, config):
    assert is_decision_current(legacy_record, config)


def test_legacy_refusal_is_current_although_the_message_is_reworded(config):
    legacy_message = "its 2,270 bytes are over report.max_bytes (10)"
    options = asdict(config.report)
    legacy_inputs = [
        compute_sha256(paths.MODELS_DIRECTORY / "tiny-mlp.onnx"),
        legacy_message,
        json.loads((paths.PREPARED_DIRECTORY / "about.json").read_text())["fingerprint"],
        make_dataclass("Report", options)(**options),
        compute_sha256(registry.MODEL_FILE),
    ]
    record = ReleaseRecord(
        decision="refused",
        reason="No model of this run may be released. "
        f"The best is tiny-mlp.onnx, but {legacy_message}.",
        decision_key=hashlib.sha256(repr(legacy_inputs).encode()).hexdigest(),
    )

    write_gate_failure("its 2,270 bytes exceed report.max_bytes (10)")

    assert is_decision_current(record, config)


@pytest.mark.parametrize("is_legacy_key", [True, False])
@pytest.mark.parametrize("changed_input", ["candidate", "champion", "gate_result", "option"])
def test_decision_is_stale_after_an_input_changes(
    legacy_record, config, is_legacy_key, changed_input
):
    record = legacy_record
    if not is_legacy_key:
        record = replace(record, decision_key=compute_decision_key(config, record.sha256))

    match changed_input:
        case "candidate":
            (paths.MODELS_DIRECTORY / "tiny-mlp.onnx").write_bytes(b"another model")
        case "champion":
            registry.MODEL_FILE.unlink()
        case "gate_result":
            write_gate_failure("it is too large")
        case "option":
            config = replace(config, report=replace(config.report, min_accuracy=0.5))

    assert not is_decision_current(record, config)


def test_decision_key_ignores_the_wording_of_a_gate_failure(config):
    write_gate_failure("it is too large")
    original_key = compute_decision_key(config, "")

    write_gate_failure("it exceeds the budget")

    assert compute_decision_key(config, "") == original_key


def test_modules_of_an_idle_run_import_no_numerical_library(legacy_workspace):
    code = (
        "import sys\n"
        "import stillhouse.release.decision_key, stillhouse.release.headline\n"
        "import stillhouse.release.status, stillhouse.release.summary_key\n"
        "import stillhouse.report.summary\n"
        "print(*sys.modules)"
    )

    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert {"numpy", "onnxruntime", "pandas", "scipy", "torch"}.isdisjoint(module_names)
