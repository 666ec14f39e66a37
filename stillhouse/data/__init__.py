"""Fetching, reading, writing and preparing datasets.

A source is read in four steps:

1. `locate` downloads and extracts it to a local path.
2. `detect` identifies its format.
3. The format's reader, in `formats`, yields record batches.
4. `reader` decodes the batches for `load`, `preparation` and inference alike.

This module imports nothing, so that each pipeline stage depends only on the code that it runs.
"""
