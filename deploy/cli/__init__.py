"""The `samebits` command."""

from samebits.deploy.cli.commands import main

__all__ = ["main"]
