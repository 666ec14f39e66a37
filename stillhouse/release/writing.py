"""Writing a decision: the files of release/, the records in data/manifests/ and the report page."""

import hashlib
from dataclasses import replace
from pathlib import Path

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.schema import PipelineConfig
from stillhouse.data.training_manifest import save_training_manifest
from stillhouse.evaluation.holdout_outputs import HoldoutOutputs
from stillhouse.release import registry
from stillhouse.release.accuracy import describe_accuracy
from stillhouse.release.card import render_model_card
from stillhouse.release.evaluated_model import EvaluatedModel
from stillhouse.release.headline import update_headline
from stillhouse.release.history import HistoryRow, encode_history
from stillhouse.release.provenance import prune_records, record_provenance
from stillhouse.release.registry import CARD_FILE, MODEL_FILE, ReleaseRecord
from stillhouse.release.summary_key import save_summary_key
from stillhouse.report.formatting import format_file_size
from stillhouse.report.release_page import write_release_page
from stillhouse.utils import paths
from stillhouse.utils.hashing import compute_sha256


def update_summary(
    record: ReleaseRecord,
    model: EvaluatedModel | None,
    dataset: PreparedDataset,
    config: PipelineConfig,
) -> ReleaseRecord:
    """Return `record` with the figures and the headline of `model`, measured on `dataset`.

    The Change line is left as it is. So is every figure if `model` is None.
    """
    lines = {"Reason": record.reason, "Skipped": dataset.describe_unreadable()}
    if model is None:
        if not record.sha256:
            lines["Released"] = "nothing yet."
        return replace(record, headline=update_headline(record.headline, lines))

    lines["Released"] = f"{model.name} ({format_file_size(len(model.content))}), as {MODEL_FILE}."
    lines["Change"] = dict(record.headline).get("Change")
    test_metrics = model.compute_unseen_metrics("test")
    return replace(
        record,
        model_name=model.name,
        sha256=model.sha256,
        test_accuracy=test_metrics.accuracy if test_metrics.image_count else None,
        test_image_count=test_metrics.image_count,
        has_training_record=model.has_training_record,
        headline=update_headline(describe_accuracy(model, config.report.confidence), lines),
    )


def write_release(
    record: ReleaseRecord,
    model: EvaluatedModel | None,
    config: PipelineConfig,
    *,
    history_row: HistoryRow | None = None,
    replaced_model: EvaluatedModel | None = None,
) -> ReleaseRecord:
    """Change release/ in one atomic step, then write the page. Return the record as stored.

    Args:
        record: The result of `update_summary`.
        model: The model that is released from now on. None leaves the model and its card alone.
        history_row: The row to append, if `record` is a new decision.
        replaced_model: The model that `model` replaces, which is kept for a rollback.
    """
    files: dict[Path, bytes | None] = {}
    if replaced_model:
        files[registry.PREVIOUS_MODEL_FILE] = replaced_model.content
        _record_model(replaced_model)
    if model:
        files[MODEL_FILE] = model.content
        teacher = _record_model(model)
        is_new_release = history_row is not None and record.decision in ("released", "chosen")
        if is_new_release or not _is_card_edited(record):
            accuracy_lines = describe_accuracy(model, config.report.confidence)
            card = render_model_card(model, accuracy_lines, teacher, config)
            files[CARD_FILE] = card_content = card.encode(errors="replace")
            record = replace(record, card_sha256=hashlib.sha256(card_content).hexdigest())
        record = replace(record, summary_version=registry.SUMMARY_VERSION)
    if history_row:
        files[registry.HISTORY_FILE] = encode_history([*registry.load_history(), history_row])
    files[registry.RECORD_FILE] = registry.encode_release_record(record)
    if replaced_model:  # an interruption must not leave a page about that model
        paths.RELEASE_PAGE_FILE.unlink(missing_ok=True)
    registry.write_release_files(files)

    if model and replaced_model:
        prune_records([model.sha256, replaced_model.sha256])
    outputs = _get_holdout_outputs(model) if model else None
    write_release_page(record.headline, outputs, config.data.name)
    save_summary_key(config)
    return record


def _is_card_edited(record: ReleaseRecord) -> bool:
    if not record.card_sha256 or not CARD_FILE.exists():
        return False
    return compute_sha256(CARD_FILE) != record.card_sha256


def _record_model(model: EvaluatedModel) -> str | None:
    """Store the model's training manifest and provenance. Return a description of its teacher."""
    if model.is_trained_on_current_dataset:
        save_training_manifest(model.dataset)
    return record_provenance(model.sha256, model.name, model.predictor.dataset_fingerprint).teacher


def _get_holdout_outputs(model: EvaluatedModel) -> HoldoutOutputs:
    indices = model.get_unseen_indices("validation", "test")
    return HoldoutOutputs(
        name=model.name,
        dataset=model.dataset,
        model_classes=model.predictor.classes,
        indices=indices,
        logits=model.logits[indices],
        has_training_record=model.has_training_record,
        logit_offsets=model.logit_offsets,
    )
