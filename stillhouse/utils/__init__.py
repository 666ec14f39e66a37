"""Errors, logging, paths, file system helpers and the thread policy."""
