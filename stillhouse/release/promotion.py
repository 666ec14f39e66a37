"""The operations that change the release: a run's promotion, and a user's commands."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from stillhouse.artifacts.prepared import PreparedDataset, load_prepared_dataset
from stillhouse.config.schema import PipelineConfig
from stillhouse.release import registry
from stillhouse.release.accuracy import describe_change
from stillhouse.release.comparison import Outcome, compare_with_champion, find_disqualification
from stillhouse.release.data_changes import find_data_changes, save_label_baseline
from stillhouse.release.decision_key import (
    compute_decision_key,
    is_decision_current,
    load_run_candidate,
)
from stillhouse.release.evaluated_model import EvaluatedModel
from stillhouse.release.headline import NO_CHANGE, clear_change, update_headline
from stillhouse.release.provenance import load_provenance
from stillhouse.release.registry import MODEL_FILE, PREVIOUS_MODEL_FILE, ReleaseRecord
from stillhouse.release.writing import update_summary, write_release
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.hashing import compute_sha256

logger = logging.getLogger(__name__)

_UNPIN_HINT = "`stillhouse release --lift` lets runs replace it again."
_RUN_DECISIONS = ("released", "kept", "refused", "blocked")


@dataclass(frozen=True)
class _ReleaseState:
    """The release before a decision, and the dataset on which that decision is made."""

    record: ReleaseRecord
    champion: EvaluatedModel | None
    dataset: PreparedDataset
    config: PipelineConfig


def promote_candidate(config: PipelineConfig) -> ReleaseRecord:
    """Release the run's candidate, unless it fails the gate or the champion is pinned or better.

    Nothing is released after an unexplained change of the data; see `accept_data_change`. Every
    call records a decision; see `is_decision_current` for whether one is needed.
    """
    state = _load_state(config)
    if state.champion and (changes := find_data_changes(state.champion, state.record.is_pinned)):
        reason = (
            "Nothing was released, because the data changed and params.yaml does not explain it. "
            f"In the source, {'; and '.join(change.message for change in changes)}. "
            "Repair the source and run again, or accept the change with "
            "`stillhouse release --accept-data`."
        )
        outcome = Outcome("blocked", changes[0].reason_code, reason)
        return _record_decision(state, outcome, None, load_run_candidate().filename)
    return _decide_on_candidate(state)


def accept_data_change(config: PipelineConfig) -> ReleaseRecord:
    """Accept the change of the data that blocked the last run, and decide on that run's candidate.

    Raises:
        StillhouseError: If the workspace's current results are not those of a blocked run.
    """
    record = registry.recover_release_record()
    has_results = paths.METRICS_FILE.exists()
    if not (record.decision == "blocked" and has_results and is_decision_current(record, config)):
        raise StillhouseError(
            "--accept-data has nothing to accept: no change of the data blocks the current "
            "results. `stillhouse run` checks the data again.",
            reason="no_data_change",
        )
    return _decide_on_candidate(_load_state(config))


def refresh_summary(config: PipelineConfig) -> ReleaseRecord:
    """Update the headline, the card and the page of a decision that is still current."""
    state = _load_state(config)
    record = state.record
    model = None
    if record.decision != "blocked":
        model = state.champion
        save_label_baseline(state.dataset, config.data)
    if record.summary_version == 0:  # its Change line compared different test images
        record = clear_change(record)
    return write_release(update_summary(record, model, state.dataset, config), model, config)


def pin_model(model_path: Path, config: PipelineConfig) -> ReleaseRecord:
    """Release `model_path` even if it fails the quality gate, and keep it through later runs.

    Raises:
        StillhouseError: If `model_path` is not an ONNX file exported by Stillhouse.
    """
    if model_path.suffix != ".onnx":
        raise StillhouseError(
            f"{model_path} is not a .onnx file. Pass one from models/ or release/.",
            reason="not_an_onnx_file",
        )
    state = _load_state(config, allow_corrupt_model=True)
    model = EvaluatedModel.load(model_path, model_path.name, state.dataset, config.data)
    model = replace(model, name=_find_original_name(model, state.record))
    if model.is_trained_on_current_dataset:
        save_label_baseline(state.dataset, config.data)

    failure = find_disqualification(model, config)
    caveat = f", although it {failure.message}" if failure else ""
    reason = f"You pinned this model{caveat}. {_UNPIN_HINT}{_describe_data_changes(model)}"
    outcome = Outcome("chosen", "pinned", reason)
    return _record_decision(state, outcome, model, model.name)


def unpin_model(config: PipelineConfig) -> ReleaseRecord:
    """Let the next run replace the released model.

    Raises:
        StillhouseError: If no model is pinned.
    """
    state = _load_state(config)
    if not state.record.is_pinned:
        raise StillhouseError(
            "No model is pinned, so --lift has nothing to do.", reason="no_pinned_model"
        )
    reason = "The model is no longer pinned. The next run decides again."
    if state.champion:
        reason += _describe_data_changes(state.champion)
    return _record_decision(state, Outcome("lifted", "unpinned", reason), state.champion, "")


def _describe_data_changes(model: EvaluatedModel) -> str:
    """Return a sentence to append to a reason if `model` is measured on suspect data, else ""."""
    changes = find_data_changes(model, is_pinned=True)
    if not changes:
        return ""
    return (
        " Its accuracy is unreliable, because it is measured on data in which "
        f"{'; and '.join(change.message for change in changes)}."
    )


def _decide_on_candidate(state: _ReleaseState) -> ReleaseRecord:
    champion, config = state.champion, state.config
    save_label_baseline(state.dataset, config.data)
    candidate_name, gate_failure_text, _ = load_run_candidate()
    if gate_failure_text:
        reason = (
            "No model from this run passes the quality gate. "
            f"The best is {candidate_name}, but {gate_failure_text}."
        )
        outcome = Outcome("refused", "below_gate", reason)
        return _record_decision(state, outcome, champion, candidate_name)
    if champion and state.record.is_pinned:
        outcome = Outcome("kept", "pinned", f"You pinned this model. {_UNPIN_HINT}")
        return _record_decision(state, outcome, champion, candidate_name)

    path = paths.MODELS_DIRECTORY / candidate_name
    candidate = EvaluatedModel.load(path, candidate_name, state.dataset, config.data)
    if champion is None:
        outcome = Outcome("released", "first_release", "It passes the quality gate.")
    elif state.record.sha256 == candidate.sha256:
        outcome = Outcome("kept", "same_model", "This run selected the same model.")
    else:
        outcome = compare_with_champion(champion, candidate, config)
    model = candidate if outcome.decision == "released" else champion
    return _record_decision(state, outcome, model, candidate_name)


def _record_decision(
    state: _ReleaseState, outcome: Outcome, model: EvaluatedModel | None, candidate_name: str
) -> ReleaseRecord:
    """Apply a decision to release/.

    Args:
        model: The model that is released from now on. None if there is still none, or if the
            dataset is not fit to measure the champion on.
        candidate_name: The model that the decision was about, for the history.
    """
    pin_states = {"chosen": True, "lifted": False}
    record = replace(
        state.record,
        decision=outcome.decision,
        reason=outcome.reason,
        reason_code=outcome.reason_code,
        is_pinned=pin_states.get(outcome.decision, state.record.is_pinned),
    )
    champion = state.champion
    replaced_model = None
    change = ""
    if model and champion is None:
        has_history = any(row["model"] for row in registry.load_history())
        change = "it replaces a missing model." if has_history else "this is the first release."
    elif model and champion and model.sha256 != champion.sha256:
        replaced_model = champion
        change = describe_change(model, champion)
        record = replace(record, previous_model_name=champion.name)

    changes = [change] if change else []
    if state.record.decision == "restored":  # that change has not been reported in a headline yet
        changes.append(state.record.reason)
    change_line = (" ".join(changes) or NO_CHANGE) if model or champion else None
    record = replace(record, headline=update_headline(record.headline, {"Change": change_line}))
    record = update_summary(record, model, state.dataset, state.config)

    is_run_decision = outcome.decision in _RUN_DECISIONS
    decision_key = compute_decision_key(state.config, record.sha256) if is_run_decision else ""
    return write_release(
        replace(record, decision_key=decision_key),
        model,
        state.config,
        history_row=registry.build_history_row(record, candidate_name, change),
        replaced_model=replaced_model,
    )


def _load_state(config: PipelineConfig, allow_corrupt_model: bool = False) -> _ReleaseState:
    """Load the release. A missing or corrupt model.onnx is restored from models/ if possible.

    Raises:
        StillhouseError: If model.onnx is corrupt and cannot be restored, unless that is allowed.
    """
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    record = registry.recover_release_record()
    is_corrupt = record.sha256 not in ("", registry.compute_champion_sha256())
    if is_corrupt and not _restore_model(record):
        if MODEL_FILE.exists() and not allow_corrupt_model:
            raise StillhouseError(
                f"{MODEL_FILE} does not have the SHA-256 in {registry.RECORD_FILE}, and neither "
                "DVC's cache nor models/ has an intact copy. Restore it with "
                "`dvc pull -f release.dvc`, or replace it with `stillhouse release MODEL`.",
                reason="corrupt_released_model",
            )
        return _ReleaseState(ReleaseRecord(), None, dataset, config)
    if not MODEL_FILE.exists():
        return _ReleaseState(record, None, dataset, config)
    name = record.model_name or MODEL_FILE.name
    champion = EvaluatedModel.load(MODEL_FILE, name, dataset, config.data)
    return _ReleaseState(record, champion, dataset, config)


def _restore_model(record: ReleaseRecord) -> bool:
    path = paths.MODELS_DIRECTORY / record.model_name
    if not path.is_file() or compute_sha256(path) != record.sha256:
        return False
    registry.write_release_files({MODEL_FILE: path.read_bytes()})
    logger.warning("%s was missing or corrupt. Restored it from %s.", MODEL_FILE, path)
    return True


def _find_original_name(model: EvaluatedModel, record: ReleaseRecord) -> str:
    """Return the name that the file had in models/, or its present name if that is unknown."""
    path = model.path.resolve()
    if path.parent == paths.MODELS_DIRECTORY.resolve():
        return model.name
    if provenance := load_provenance(model.sha256):
        return provenance.name
    recorded_names = {
        PREVIOUS_MODEL_FILE.resolve(): record.previous_model_name,
        MODEL_FILE.resolve(): record.model_name,
    }
    return recorded_names.get(path) or model.name
