"""Receiving the weights that a trainer broadcasts, in vLLM's protocol. Only `nccl` uses a GPU."""
