"""Answers as values that are equal only if every bit is."""

import struct

PROMPTS = [
    f"{opening} {subject}"
    for opening in ("Tell me about", "Here is a short poem on", "Q: Why do people like", "1, 2, 3:")
    for subject in ("rain", "the moon", "old maps", "tea", "chess", "trains in winter", "bees", "a quiet sea")
]


def fp32_bits(value):
    packed = struct.pack("<f", value)
    assert struct.unpack("<f", packed)[0] == value, f"{value!r} is not an fp32 value."
    return int.from_bytes(packed, "little")


def choice_bits(choice):
    """Of a completion that was asked for `logprobs` and `return_token_ids`."""
    logprobs = choice["logprobs"]
    own = [fp32_bits(value) for value in logprobs["token_logprobs"]]
    best = [sorted(map(fp32_bits, table.values())) for table in logprobs["top_logprobs"]]
    return choice["token_ids"], own, best


def output_bits(output):
    """The same, of a `CompletionOutput`."""
    tables = output.logprobs
    own = [fp32_bits(table[token].logprob) for token, table in zip(output.token_ids, tables, strict=True)]
    best = [sorted(fp32_bits(entry.logprob) for entry in table.values()) for table in tables]
    return output.token_ids, own, best
