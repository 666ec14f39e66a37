"""Image files in `CLASS/` or `SPLIT/CLASS/` directories, or beside a table of their labels.

`reader` calls `labelling`, which combines what the directories say (`layout`, less what
`derived_images` excludes) with what the other files say (`annotations`). A table is parsed by
`table_files`, interpreted by `label_tables`, and matched to the images by `path_index`.
"""

from stillhouse.data.formats.imagefolder.path_index import IMAGE_SUFFIX_PATTERN as FILENAME_PATTERN
from stillhouse.data.formats.imagefolder.reader import matches_header, read_batches
from stillhouse.data.formats.imagefolder.writer import SINGLE_FILE_SUFFIXES, write_dataset

__all__ = [
    "FILENAME_PATTERN",
    "SINGLE_FILE_SUFFIXES",
    "matches_header",
    "read_batches",
    "write_dataset",
]
