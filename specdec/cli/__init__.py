"""The command line. Commands import the engine only when they run, so that `--help` is quick."""

from specdec.cli.app import main

__all__ = ["main"]
