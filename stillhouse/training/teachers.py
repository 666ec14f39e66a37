"""Trains, scores and calibrates the teacher."""

from dataclasses import replace
from itertools import chain

from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.training import AugmentationConfig, TeacherConfig
from stillhouse.models.architectures import build_network
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.models.frozen_encoder import build_frozen_encoder
from stillhouse.models.weights import resolve_weights_path
from stillhouse.training.augmentation import AugmentationParams
from stillhouse.training.batches import BatchLoader, StepSchedule
from stillhouse.training.builders import (
    build_labelled_loader,
    build_model_spec,
    build_supervised_members,
)
from stillhouse.training.checkpoints import Checkpoint
from stillhouse.training.image_source import ImageSource, iter_unaugmented
from stillhouse.training.label_errors import count_out_of_fold_units, predict_out_of_fold
from stillhouse.training.phases import PhaseTracker, ProgressCounter
from stillhouse.training.scoring import (
    count_scoring_units,
    evaluate_and_calibrate,
    get_scored_indices,
)
from stillhouse.training.soft_labels import cap_view_count
from stillhouse.training.trainer import TrainingResult, train_models
from stillhouse.utils import paths

BACKBONE_PHASE = "backbone features"
TRAINING_PHASE = "training"
SCORING_PHASE = "scoring and calibration"
LABEL_ERROR_PHASE = "finding label errors"


def train_teacher(
    config: TeacherConfig,
    dataset: PreparedDataset,
    device_context: DeviceContext,
    checkpoint: Checkpoint | None = None,
    feature_cache: FeatureCache | None = None,
) -> tuple[Classifier, list[ModelPredictions]]:
    """Train the teacher, which is an ensemble if `config.seeds` has several seeds.

    Returns:
        The calibrated teacher, and a list of predictions: the teacher's, which include the
        out-of-fold ones, and then each member's if it is an ensemble.
    """
    model_spec = build_model_spec(config, dataset, paths.CUSTOM_TEACHER_DIRECTORY)
    loader = _build_teacher_loader(config, dataset)
    weights_path = resolve_weights_path(config, paths.CUSTOM_TEACHER_DIRECTORY)

    phase_names = [TRAINING_PHASE, SCORING_PHASE, LABEL_ERROR_PHASE]
    if config.frozen == "all" and feature_cache is not None:
        phases = PhaseTracker("teacher", [BACKBONE_PHASE, *phase_names])
        _fill_feature_cache(
            Classifier(model_spec, [build_network(model_spec, 0, weights_path)]),
            loader,
            dataset,
            device_context,
            feature_cache,
            phases,
        )
    else:
        phases = PhaseTracker("teacher", phase_names)

    with phases.track(TRAINING_PHASE, loader.schedule.step_count) as report_progress:
        result = train_models(
            model_spec,
            build_supervised_members(config),
            loader,
            device_context,
            weights_path=weights_path,
            feature_cache=feature_cache,
            name="teacher",
            validation_dataset=dataset,
            checkpoint=checkpoint,
            on_progress=report_progress,
        )

    teacher, predictions = _score_teacher(
        config, result, dataset, device_context, feature_cache, phases
    )

    unit_count = count_out_of_fold_units(config, dataset)
    with phases.track(LABEL_ERROR_PHASE, unit_count) as report_progress:
        progress = ProgressCounter(report_progress)
        predicted_classes, error_scores = predict_out_of_fold(
            config, teacher, dataset, device_context, feature_cache, progress
        )
    predictions[0] = replace(
        predictions[0], out_of_fold_predictions=predicted_classes, label_error_scores=error_scores
    )
    return teacher, predictions


def _build_teacher_loader(config: TeacherConfig, dataset: PreparedDataset) -> BatchLoader:
    indices = dataset.get_indices("train")
    schedule = StepSchedule.from_epochs(config.epochs, config.batch_size, len(indices))
    augmentation: AugmentationParams | AugmentationConfig = config.augment
    if config.frozen == "all":
        # Few views, identical in every run, so that the feature cache holds them.
        view_count = cap_view_count(config.views, len(indices))
        image_hashes = dataset.get_image_hashes(indices)
        augmentation = AugmentationParams.from_image_hashes(
            config.augment, view_count, image_hashes, seed=0
        )
    return build_labelled_loader(dataset, indices, schedule, config.seeds[0], augmentation)


def _fill_feature_cache(
    model: Classifier,
    loader: BatchLoader,
    dataset: PreparedDataset,
    device_context: DeviceContext,
    feature_cache: FeatureCache,
    phases: PhaseTracker,
) -> None:
    """Run the frozen backbone on every view that the later phases need.

    This is most of the stage's time, and only as one phase can its remaining time be estimated.
    """
    assert model.stem is not None
    encode = build_frozen_encoder(model.model_spec, model.stem, device_context, feature_cache)
    input_shape = model.model_spec.input_shape
    training_images = ImageSource(
        loader.images, loader.indices, input_shape, device_context, loader.augmentation
    )
    view_indices = range(1 + loader.max_view_index)
    scored_indices = get_scored_indices(dataset)
    chunks = chain(
        *(training_images.iter_chunks(view_index) for view_index in view_indices),
        iter_unaugmented(loader.images, scored_indices, input_shape, device_context),
    )
    image_count = len(view_indices) * len(training_images) + len(scored_indices)
    with phases.track(BACKBONE_PHASE, image_count) as report_progress:
        progress = ProgressCounter(report_progress)
        for chunk in chunks:
            encode(chunk)
            progress.add(len(chunk))


def _score_teacher(
    config: TeacherConfig,
    result: TrainingResult,
    dataset: PreparedDataset,
    device_context: DeviceContext,
    feature_cache: FeatureCache | None,
    phases: PhaseTracker,
) -> tuple[Classifier, list[ModelPredictions]]:
    """Return the calibrated teacher, with its predictions and then those of its members."""
    model_spec = result.model.model_spec
    learning_curves = result.validation_error_rates
    networks = [result.model.extract_member(index) for index in range(len(config.seeds))]
    teacher = Classifier(model_spec, networks)
    models = [(teacher, "teacher", config.seeds[0], learning_curves.mean(0))]
    if len(networks) > 1:
        for network, seed, curve in zip(networks, config.seeds, learning_curves, strict=True):
            models.append((Classifier(model_spec, [network]), "member", seed, curve))

    unit_count = len(models) * count_scoring_units(dataset)
    with phases.track(SCORING_PHASE, unit_count) as report_progress:
        progress = ProgressCounter(report_progress)
        predictions = [
            evaluate_and_calibrate(
                model, dataset, device_context, role, seed, curve, feature_cache, progress
            )
            for model, role, seed, curve in models
        ]
    return teacher, predictions
