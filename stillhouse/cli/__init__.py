"""The `stillhouse` command."""

from stillhouse.cli.app import main

__all__ = ["main"]
