"""A process that outlives the front, to kill what is left of its Ray however the front ended.

It runs as a script, and imports nothing of samebits.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MARK = "SAMEBITS_RAY"
_PATIENCE = 30  # seconds; a process that holds a GPU can take a while to go


def marking(directory: str) -> dict[str, str]:
    """The environment that dooms a process, and all that it starts."""
    return {_MARK: directory, "SPT_NOENV": "1"}  # or a worker would write its title over its environment


@contextmanager
def reaper(directory: str) -> Iterator[None]:
    """On leaving, or when this process dies, the marked processes are killed and `directory` is removed."""
    command = [sys.executable, "-I", "-S", __file__, directory, str(os.getpid())]
    # In a process group of its own, a signal to the front's group spares it.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
    try:
        yield
    finally:
        process.communicate(b"\n")


def kill_marked(directory: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    # Again and again, because a process can have a child between being listed and being killed.
    while (doomed := _marked(directory)) and time.monotonic() < deadline:
        for process in doomed:
            with suppress(ProcessLookupError):
                os.kill(int(process.name), signal.SIGKILL)
        while any(map(_exists, doomed)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _marked(directory: str) -> list[Path]:
    entry, found = os.fsencode(f"{_MARK}={directory}"), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if entry in (process / "environ").read_bytes().split(b"\0"):
                found.append(process)
    return found


def _exists(process: Path) -> bool:
    try:
        return (process / "stat").read_text().rpartition(") ")[2][0] != "Z"
    except (OSError, IndexError):
        return False


def _main(directory: str, front: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A fork of the front would keep the pipe open, so the parent is checked too.
    while os.getppid() == front and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    kill_marked(directory)
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
