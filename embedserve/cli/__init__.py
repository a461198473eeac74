"""The command line. Each command imports what is heavy only when it runs."""

from embedserve.cli.app import main

__all__ = ["main"]
