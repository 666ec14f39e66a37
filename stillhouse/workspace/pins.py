"""Pinning the hash of pretrained weights in params.yaml, so that DVC detects when they change."""

from stillhouse.config import editing
from stillhouse.config.schema import PipelineConfig
from stillhouse.config.validation import read_config_text
from stillhouse.models.weights import compute_pin
from stillhouse.utils import paths
from stillhouse.utils.transaction import FileTransaction


def add_missing_pins(config: PipelineConfig, transaction: FileTransaction) -> None:
    """Write the `pin` of each timm model that lacks a current one. This may download weights."""
    for key, training_config in config.training_configs.items():
        timm_name = training_config.timm_name
        if not timm_name or training_config.is_pinned:
            continue
        change = editing.build_nested_dict(f"{key}.pin", compute_pin(timm_name))
        params_text = editing.merge_into_yaml(read_config_text(paths.PARAMS_FILE), [change])
        transaction.write(paths.PARAMS_FILE, params_text)
        transaction.add_message(f"Pinned the weights of {timm_name} in {paths.PARAMS_FILE}.")
