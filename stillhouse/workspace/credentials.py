"""Moving URLs that contain credentials out of the files that git tracks."""

import re
from pathlib import Path

from stillhouse.config import editing
from stillhouse.config.data import DataConfig, is_descriptor
from stillhouse.config.validation import read_config_text
from stillhouse.data.sources import descriptor
from stillhouse.data.sources.credentials import PRIVATE_URLS_FILE, save_private_url
from stillhouse.utils import paths
from stillhouse.utils.transaction import FileTransaction
from stillhouse.utils.urls import has_credentials, strip_credentials


def create_url_reference(url: str, workspace_root: Path = Path()) -> tuple[Path, str]:
    """Save `url` outside git, and return the path and text of a descriptor that refers to it.

    The path is relative to `workspace_root`. The caller writes the descriptor.
    """
    reference = save_private_url(url, workspace_root)
    stem = re.sub(r"^\$stillhouse_url_", "private-", reference.lower())
    text = (
        f"# {strip_credentials(url)}\n"
        f"# The full URL is in this environment variable or in {PRIVATE_URLS_FILE}.\n"
        "version: 2\n"
        f"url: {reference}\n"
    )
    return Path(f"sources/{stem}.yaml"), text


def extract_credentials(data_config: DataConfig, transaction: FileTransaction) -> None:
    """Replace each URL with credentials, in params.yaml or a descriptor, by a reference."""
    for key, source in data_config.sources.items():
        if has_credentials(source):
            _extract_from_params(key, source, transaction)
        elif is_descriptor(source) and Path(source).is_file():
            _extract_from_descriptor(Path(source), transaction)


def _extract_from_params(key: str, url: str, transaction: FileTransaction) -> None:
    descriptor_path, descriptor_text = create_url_reference(url)
    transaction.write(descriptor_path, descriptor_text)
    change = {"data": {key: str(descriptor_path)}}
    params_text = editing.merge_into_yaml(read_config_text(paths.PARAMS_FILE), [change])
    transaction.write(paths.PARAMS_FILE, params_text)
    message = _describe_extraction(url, paths.PARAMS_FILE)
    transaction.add_message(f"{message} Add {descriptor_path} to git.")


def _extract_from_descriptor(descriptor_path: Path, transaction: FileTransaction) -> None:
    spec = descriptor.load_source_spec(descriptor_path)
    private_urls = {
        location
        for location in (*spec.mirrors, spec.url)
        if isinstance(location, str) and has_credentials(location)
    }
    if not private_urls:
        return
    document = editing.load_yaml(read_config_text(descriptor_path))
    for url in sorted(private_urls):
        reference = save_private_url(url)
        if spec.url == url:
            document["url"] = reference
        else:
            mirrors = document["from"]
            document["from"] = [reference if mirror == url else mirror for mirror in mirrors]
        transaction.add_message(_describe_extraction(url, descriptor_path))
    document["version"] = descriptor.FORMAT_VERSION
    transaction.write(descriptor_path, editing.dump_yaml(document))


def _describe_extraction(url: str, source_file: Path) -> str:
    return (
        f"Moved the credentials of {strip_credentials(url)} from {source_file} to "
        f"{PRIVATE_URLS_FILE}. If they are in git's history, change the password or token."
    )
