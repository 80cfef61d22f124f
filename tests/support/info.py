"""What an engine says of itself, for tests that start none."""

from dataclasses import replace

from samebits.workers.messages import EngineInfo

_USUAL = EngineInfo(
    fingerprint=None,
    device="cpu",
    attention_backend="CPU_ATTN",
    block_size=16,
    cache_blocks=64,
    max_model_len=999,
    vocab_size=999,
    eos_token_ids=(),
    weight_bytes=0,
)


def engine_info(**facts):
    return replace(_USUAL, **facts)
