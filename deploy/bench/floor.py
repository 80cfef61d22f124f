"""What an H100 could reach at best on each preset: `python -m samebits.deploy.bench.floor`."""

from samebits.deploy.bench.command import ONE_GPU_PRESETS, PRESETS
from samebits.deploy.bench.workloads import USUAL, WORKLOADS, Workload
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.spec_reader import read_spec

_BYTES_A_SECOND = 3.0e12
_PRODUCTS_A_SECOND = 400e12
_BF16_BYTES = 2


def _attention_weights(spec: ModelSpec) -> int:
    if (latent := spec.latent) is None:
        return 2 * spec.hidden_size * (spec.heads + spec.kv_heads) * spec.head_size
    per_head = spec.hidden_size * (latent.plain_size + spec.head_size + latent.value_size)
    per_head += latent.size * (latent.plain_size + latent.value_size)
    return spec.heads * per_head + spec.hidden_size * (latent.size + spec.head_size)


def _layer_weights(spec: ModelSpec, tokens: int) -> float:
    """How many weights a step reads, if tokens choose their experts evenly."""
    dense_layers, mixtures = spec.layers, 0.0
    if experts := spec.experts:
        chosen = experts.count * (1 - (1 - experts.top_k / experts.count) ** tokens)
        each = spec.hidden_size * (experts.count + 3 * (chosen * experts.width + experts.shared_width))
        dense_layers, mixtures = spec.layers - len(experts.layers), len(experts.layers) * each
    dense = dense_layers * 3 * spec.hidden_size * spec.mlp_width
    return spec.layers * _attention_weights(spec) + dense + mixtures


def _step_seconds(spec: ModelSpec, sequences: int, count: int, length: int, keys: int) -> float:
    """For the last `count` of `length` positions of each sequence, which have `keys` between them.

    MLA's prefill counts as not absorbed.
    """
    latent, head = spec.latent, spec.vocab_size * spec.hidden_size
    cached = latent.size + spec.head_size if latent else 2 * spec.kv_heads * spec.head_size
    per_pair = latent.plain_size + spec.head_size + latent.value_size if latent else 2 * spec.head_size
    pairs = count * (length - (count - 1) / 2)
    products = count * _layer_weights(spec, 1) + spec.layers * spec.heads * per_pair * pairs + head
    weights = _layer_weights(spec, sequences * count) * (1 if spec.uses_fp8 else _BF16_BYTES)
    traffic = weights + (head + keys * spec.layers * cached) * _BF16_BYTES
    return max(sequences * products / _PRODUCTS_A_SECOND, traffic / _BYTES_A_SECOND)


def best_rate(spec: ModelSpec, workload: Workload) -> float:
    """Output tokens a second, if each step took only its arithmetic or its memory traffic.

    A prompt is computed once for all its samples, and each later step reads it once.
    """
    requests, answers, prompt = workload.requests, workload.answers, workload.tokens_in
    seconds = _step_seconds(spec, requests, prompt, prompt, requests * prompt)
    for drawn in range(1, workload.tokens_out):
        seconds += _step_seconds(spec, answers, 1, prompt + drawn, requests * prompt + answers * drawn)
    return answers * workload.tokens_out / seconds


def main() -> None:
    names = (*USUAL, "reasoning")
    print(f"{'':16}", *(f"{name:>9}" for name in names))
    for preset in ONE_GPU_PRESETS:
        spec = read_spec(PRESETS[preset])
        print(f"{preset:16}", *(f"{best_rate(spec, WORKLOADS[name]):9,.0f}" for name in names))


if __name__ == "__main__":
    main()
