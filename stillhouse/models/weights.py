"""Locating and verifying pretrained weights. Only safetensors files are ever read."""

import logging
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from stillhouse.config.training import TrainingConfig
from stillhouse.models import hub
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.hashing import compute_sha256

logger = logging.getLogger(__name__)

# For the pins without a revision that the preset `photos` wrote into workspaces of 0.2.0.
_REVISIONS_BY_SHA256 = {
    # vit_small_patch14_dinov2.lvd142m
    "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081": (
        "4610ca143709d58a633b6397a74412c2c3842454"
    ),
    # mobilenetv3_small_100.lamb_in1k
    "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697": (
        "76b303ec28c466e9df37f4745dfb7aef20ab87ae"
    ),
}


def resolve_weights_path(config: TrainingConfig, custom_directory: Path) -> Path | None:
    """Return the pretrained weights of `config`, downloading them if necessary.

    Args:
        custom_directory: The location of the model's directory under custom/.

    Returns:
        None if the model is trained from scratch.

    Raises:
        StillhouseError: If the weights are unavailable or do not match `config.pin`.
    """
    timm_name = config.timm_name
    if not timm_name or config.weights == "none":
        return None
    if config.weights != "hub":
        relative_parts = Path(config.weights).parts[2:]  # after custom/teacher or custom/students
        local_path = custom_directory.joinpath(*relative_parts)
        if not local_path.is_file():
            raise StillhouseError(
                f"{config.weights} does not exist. Put the weights there.",
                reason="weights_not_found",
            )
        return local_path

    return _resolve_hub_weights(timm_name, config.pin if config.is_pinned else None)


def compute_pin(timm_name: str) -> str:
    """Return the `pin` for params.yaml, `NAME@REVISION:SHA-256`, of the hub's weights.

    The revision selects the file to download, and the hash verifies it.
    """
    path = hub.find_cached_weights(_get_repository(timm_name)) or _download_weights(timm_name)
    return _format_pin(timm_name, path)


def describe_weights_source(config: TrainingConfig) -> str:
    """Return the source and licence of the pretrained weights, or "" if there are none."""
    if not config.timm_name or config.weights == "none":
        return ""
    pretrained_config = get_pretrained_config(config.timm_name)
    licence = pretrained_config.license or "not stated"
    if config.weights != "hub":
        return f"{config.weights}, licence {licence} (as timm lists for {config.timm_name})"
    return f"huggingface.co/{pretrained_config.hf_hub_id}, licence {licence}"


def get_pretrained_config(timm_name: str) -> Any:
    """Return timm's `PretrainedCfg` for `ARCHITECTURE[.TAG]`, without network access."""
    import timm

    if not timm.is_model(timm_name.partition(".")[0]):
        matches = get_close_matches(timm_name, timm.list_pretrained(), n=1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise StillhouseError(
            f"params.yaml: timm has no model {timm_name}.{hint}", reason="unknown_timm_model"
        )
    try:
        return timm.models.get_pretrained_cfg(timm_name, allow_unregistered=False)
    except RuntimeError as error:
        raise StillhouseError(
            f"params.yaml: {error} See timm.list_pretrained().", reason="unknown_timm_model"
        ) from None


def _get_repository(timm_name: str) -> str:
    repository = get_pretrained_config(timm_name).hf_hub_id
    if not repository:
        raise StillhouseError(
            f"params.yaml: timm has no pretrained weights for {timm_name} on the hub. Choose a "
            "model from timm.list_pretrained(), or train from scratch, with `weights: none` and "
            "`frozen: null`.",
            reason="no_pretrained_weights",
        )
    return repository


def _resolve_hub_weights(timm_name: str, pin: str | None) -> Path:
    revision, expected_sha256 = _parse_pin(pin) if pin else (None, None)
    for cached_revision in dict.fromkeys([revision, None]):  # None is the main branch
        cached_path = hub.find_cached_weights(_get_repository(timm_name), cached_revision)
        if cached_path and compute_sha256(cached_path) == expected_sha256:
            return cached_path
    path = _download_weights(timm_name, revision)
    if compute_sha256(path) != expected_sha256:
        problem = "do not match the pin" if pin else "are not pinned yet"
        raise StillhouseError(
            f"params.yaml: the hub's weights for {timm_name} {problem}. To use them, add this "
            f"line next to its architecture:\n  pin: {_format_pin(timm_name, path)}",
            reason="weights_pin_mismatch" if pin else "weights_not_pinned",
        )
    return path


def _download_weights(timm_name: str, revision: str | None = None) -> Path:
    logger.info("Downloading the weights of %s.", timm_name)
    return hub.download_weights(_get_repository(timm_name), revision)


def _format_pin(timm_name: str, cached_path: Path) -> str:
    return f"{timm_name}@{hub.get_revision(cached_path)}:{compute_sha256(cached_path)}"


def _parse_pin(pin: str) -> tuple[str | None, str]:
    """Return the revision, if it is known, and the SHA-256 of `NAME@[REVISION:]SHA-256`."""
    _, _, version = pin.rpartition("@")
    revision, _, sha256 = version.rpartition(":")
    return revision or _REVISIONS_BY_SHA256.get(sha256), sha256
