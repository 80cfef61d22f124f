"""Files of receipts, and `samebits replay` on them."""

import copy
import io
import json
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from samebits.deploy.cli.commands import parse


class Result(NamedTuple):
    status: int
    lines: list[str]  # without the file's name
    errors: str


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def replay(model, content, *flags):
    """`content` is a path, the bytes of a file, or what goes on each of its lines."""
    with tempfile.TemporaryDirectory() as scratch:
        path = content
        if not isinstance(content, Path):
            path = Path(scratch) / "receipts.jsonl"
            lines = content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode()
            path.write_bytes(lines)
        args = parse(["replay", str(model), str(path), "--device", "cpu", *flags])
        out, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with redirect_stdout(out), redirect_stderr(errors):
            status = args.run(args)
    lines = out.buffer.getvalue().decode().replace(f"{path}, ", "").splitlines()
    return Result(status, lines, errors.buffer.getvalue().decode())


def with_sampling(receipt, **changes):
    return receipt | {"sampling": receipt["sampling"] | changes}


def with_another_token(receipt, index):
    changed = copy.deepcopy(receipt)
    changed["token_ids"][index] ^= 1
    return changed
