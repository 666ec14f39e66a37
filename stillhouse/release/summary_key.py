"""Whether the card, the headline and reports/release.html describe the current results.

They also depend on inputs that cannot change a decision, such as the dataset's caveats. An idle run
compares the key, so this module must stay quick to import.
"""

from stillhouse.config.schema import PipelineConfig
from stillhouse.release import registry
from stillhouse.release.decision_key import compute_label_settings_key
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.hashing import compute_cache_key

# The page is not tracked, so neither is its key.
KEY_FILE = paths.STATE_DIRECTORY / "release-summary.key"


def is_summary_current(config: PipelineConfig) -> bool:
    return registry.read_optional_file(KEY_FILE) == _compute_summary_key(config)


def save_summary_key(config: PipelineConfig) -> None:
    write_bytes_atomically(KEY_FILE, _compute_summary_key(config))


def _compute_summary_key(config: PipelineConfig) -> bytes:
    files = (
        registry.RECORD_FILE,
        paths.PREPARED_DIRECTORY / "about.json",
        paths.REPORT_FILE,
        paths.RELEASE_PAGE_FILE,
    )
    key = compute_cache_key(
        registry.SUMMARY_VERSION,
        [path if path.exists() else None for path in files],
        registry.CARD_FILE.exists(),
        compute_label_settings_key(config.data),
    )
    return key.encode()
