"""Files of receipts, and `samebits replay` on them."""

import copy
import io
import json
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import tokenizers

from samebits.deploy.cli.commands import parse


class Result(NamedTuple):
    status: int
    lines: list[str]  # without the file's name
    errors: str


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def saved(content, path):
    """`content` is a path, the bytes of a file, or what goes on each of its lines."""
    if isinstance(content, Path):
        return content
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode())
    return path


def replay(model, content, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        path = saved(content, Path(scratch) / "receipts.jsonl")
        return _run(["replay", model, path, "--device", "cpu", *flags], f"{path}, ")


def diff(first, second):
    """The files are called A and B."""
    with tempfile.TemporaryDirectory() as scratch:
        return _run(
            ["diff", saved(first, Path(scratch) / "A"), saved(second, Path(scratch) / "B")], f"{scratch}/"
        )


def _run(words, hidden):
    args = parse(list(map(str, words)))
    out, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(errors):
        status = args.run(args)
    lines = out.buffer.getvalue().decode().replace(hidden, "").splitlines()
    return Result(status, lines, errors.buffer.getvalue().decode())


def write_byte_tokenizer(folder, markers=()):
    """A token for each byte, and a special one for each marker. Recorded receipts rely on its ids."""
    words = ["<unused0>", "<unused1>", "<eos>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", *markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def with_sampling(receipt, **changes):
    return receipt | {"sampling": receipt["sampling"] | changes}


def with_another_token(receipt, index):
    changed = copy.deepcopy(receipt)
    changed["token_ids"][index] ^= 1
    return changed
