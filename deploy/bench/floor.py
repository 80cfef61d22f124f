"""What an H100 could reach at best on each preset: `python -m samebits.deploy.bench.floor`."""

from typing import NamedTuple

from samebits.deploy.bench.command import ONE_GPU_PRESETS, PRESETS
from samebits.deploy.bench.workloads import USUAL, WORKLOADS, Workload
from samebits.kernels.arithmetic import DELTA_SPAN, MXFP4_BLOCK
from samebits.workers.models.spec import LayerSpec, ModelSpec
from samebits.workers.models.spec_reader import read_spec

_BYTES_A_SECOND = 3.0e12
_PRODUCTS_A_SECOND = 400e12
_BF16_BYTES = 2
_MXFP4_BYTES = 1 / 2 + 1 / MXFP4_BLOCK
# Decode reads a state's upper half, and once a span it reads the lower half and writes both.
_STATE_BYTES = _BF16_BYTES * (1 + 3 / DELTA_SPAN)


class _Step(NamedTuple):
    """It computes the last `rows` of `length` positions of each sequence, which have `keys` between them."""

    sequences: int
    rows: int
    length: int
    keys: int


def _attention_weights(spec: ModelSpec, layer: LayerSpec) -> int:
    if (delta := spec.delta) and layer.linear:
        values = delta.value_heads * delta.value_size
        return spec.hidden_size * (2 * delta.key_heads * delta.key_size + 3 * values + 2 * delta.value_heads)
    if (latent := spec.latent) is None:
        return spec.hidden_size * ((2 + spec.output_gate) * spec.heads + 2 * layer.kv_heads) * layer.head_size
    per_head = spec.hidden_size * (latent.plain_size + spec.head_size + latent.value_size)
    per_head += latent.size * (latent.plain_size + latent.value_size)
    return spec.heads * per_head + spec.hidden_size * (latent.size + spec.head_size)


def _layer_weights(spec: ModelSpec, index: int, tokens: int) -> tuple[float, float]:
    """How many a step reads outside the routed experts, and in them if tokens choose evenly."""
    layer, experts = spec.layer(index), spec.experts
    attention = _attention_weights(spec, layer)
    if experts is None or not spec.has_experts(index):
        return attention + 3 * spec.hidden_size * layer.mlp_width, 0
    chosen = experts.count * (1 - (1 - experts.top_k / experts.count) ** tokens)
    others = attention + spec.hidden_size * (experts.count + 3 * experts.shared_width)
    return others, 3 * spec.hidden_size * chosen * experts.width


def _mixing(spec: ModelSpec, layer: LayerSpec, step: _Step) -> tuple[float, float]:
    """The products for one sequence, and the bytes of cache for all. MLA's prefill counts as not absorbed."""
    sequences, count, length, keys = step
    if (delta := spec.delta) and layer.linear:
        state = delta.value_heads * delta.value_size * delta.key_size
        return 3 * count * state, sequences * state * _STATE_BYTES
    latent = spec.latent
    cached = latent.size + spec.head_size if latent else 2 * layer.kv_heads * layer.head_size
    per_pair = latent.plain_size + spec.head_size + latent.value_size if latent else 2 * layer.head_size
    seen = length - (count - 1) / 2
    if layer.window:
        seen, keys = min(seen, layer.window), min(keys, sequences * (layer.window + count - 1))
    return spec.heads * per_pair * count * seen, keys * cached * _BF16_BYTES


def _step_seconds(spec: ModelSpec, step: _Step) -> float:
    products: float = spec.vocab_size * spec.hidden_size
    traffic, size = products * _BF16_BYTES, 1 if spec.uses_fp8 else _BF16_BYTES
    for index in range(spec.layers):
        mixed, cached = _mixing(spec, spec.layer(index), step)
        others, routed = _layer_weights(spec, index, step.sequences * step.rows)
        products += step.rows * sum(_layer_weights(spec, index, 1)) + mixed
        traffic += others * size + routed * (_MXFP4_BYTES if spec.uses_mxfp4 else size) + cached
    return max(step.sequences * products / _PRODUCTS_A_SECOND, traffic / _BYTES_A_SECOND)


def best_rate(spec: ModelSpec, workload: Workload) -> float:
    """Output tokens a second, if each step took only its arithmetic or its memory traffic.

    A prompt is computed once for all its samples, and each later step reads it once.
    """
    requests, answers, prompt = workload.requests, workload.answers, workload.tokens_in
    seconds = _step_seconds(spec, _Step(requests, prompt, prompt, requests * prompt))
    for drawn in range(1, workload.tokens_out):
        seconds += _step_seconds(spec, _Step(answers, 1, prompt + drawn, requests * prompt + answers * drawn))
    return answers * workload.tokens_out / seconds


def main() -> None:
    names = (*USUAL, "reasoning", "chat-32")
    print(f"{'':16}", *(f"{name:>9}" for name in names))
    for preset in ONE_GPU_PRESETS:
        spec = read_spec(PRESETS[preset])
        print(f"{preset:16}", *(f"{best_rate(spec, WORKLOADS[name]):9,.0f}" for name in names))


if __name__ == "__main__":
    main()
