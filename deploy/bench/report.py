"""The file that `--json` names."""

import json
from pathlib import Path
from typing import Any

from samebits.errors import StartupError


def check_path(path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise StartupError(f"--json {path} must name a file in a folder that exists.")


def save(report: dict[str, Any], path: Path | None) -> None:
    """Call this after each row, so that a run that is cut short keeps its figures."""
    if path is None:
        return
    try:
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise StartupError(f"--json {path} cannot be written: {error.strerror}. Name another file.") from None
