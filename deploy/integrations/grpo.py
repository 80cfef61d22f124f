"""TRL's GRPO trainer, with no gap between the logprobs that it samples by and those that it trains on."""

import inspect
import logging
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from samebits.deploy.integrations.gap import GapLoggingTrainer
from samebits.deploy.integrations.samplers import LocalSampler, Sampler, ServerSampler
from samebits.errors import RequestError, StartupError
from samebits.workers.training.exact import causal_model, make_exact, served_weights

logger = logging.getLogger(__name__)

_RESHAPES = "the trainer's logprobs are over the whole vocabulary, after the temperature alone"
_SAMPLES = "samebits does the sampling"
# Fields of GRPOConfig, each with the values that are allowed and the reason.
_REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "top_p": ((1.0, None), _RESHAPES),
    "top_k": ((0, -1, None), _RESHAPES),
    "min_p": ((None, 0), _RESHAPES),
    "repetition_penalty": ((1.0, None), _RESHAPES),
    "generation_kwargs": ((None, {}), _RESHAPES),
    "vllm_structured_outputs_regex": ((None,), _RESHAPES),
    "use_vllm": ((False,), _SAMPLES),
    "use_transformers_continuous_batching": ((False,), _SAMPLES),
    "use_liger_kernel": ((False,), "its kernels have other bits"),
    "neftune_noise_alpha": ((None,), "the sampler adds no noise"),
    "deepspeed": ((None,), "the weights cannot be gathered from DeepSpeed"),
}


def _refuse_settings(args: Any, rollout_func: object) -> None:
    for name, (allowed, reason) in _REFUSED.items():
        if (value := getattr(args, name, allowed[0])) not in allowed:
            raise StartupError(
                f"With {name}={value!r} the gap cannot be 0: {reason}. Set it to {allowed[0]}."
            )
    if rollout_func is not None:
        raise StartupError(f"With a rollout_func the gap cannot be 0: {_SAMPLES}. Leave it out.")


def _share_in_use(device: torch.device) -> float:
    """An engine counts all that its process holds on the GPU, and so the trainer's model too."""
    return (
        torch.cuda.memory_reserved(device) / torch.cuda.mem_get_info(device)[1]
        if device.type == "cuda"
        else 0
    )


class ExactGRPOTrainer(GapLoggingTrainer):
    """Takes GRPOTrainer's arguments, and these.

    `server_url` is a samebits server with --enable-weight-updates, and `api_key` its key, by default
    VLLM_API_KEY. The weights go to it through `weights_dir`, which is in `output_dir` by default.
    With no server, each process samples from an `LLM` of its own, whose keywords are `llm_options`.
    """

    def __init__(
        self,
        *arguments: Any,
        server_url: str | None = None,
        api_key: str | None = None,
        weights_dir: str | os.PathLike[str] | None = None,
        llm_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **keywords).arguments
        _refuse_settings(given.get("args"), given.get("rollout_func"))
        if server_url is not None and llm_options:
            raise StartupError("Give server_url or llm_options, and not both.")
        super().__init__(*arguments, **keywords)
        if self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2):
            raise StartupError("The weights cannot be gathered from DeepSpeed or FSDP1. Use FSDP2 or DDP.")
        self._policy = make_exact(cast(nn.Module, self.model))
        if self.ref_model is not None:  # so that the KL divergence starts at exactly 0 too
            make_exact(self.ref_model)

        args: Any = self.args
        config = causal_model(self._policy).config
        self.sampler: Sampler
        if server_url is None:
            device = self.accelerator.device
            defaults = {
                "device": device.type,
                "gpu_memory_utilization": min(_share_in_use(device) + args.vllm_gpu_memory_utilization, 1),
                "max_model_len": args.vllm_max_model_length,
            }
            options = {**defaults, **(llm_options or {})}
            self.sampler = LocalSampler(config, options, sleeps=args.vllm_enable_sleep_mode)
        else:
            # Trainer pushes no folder to the Hub whose name starts like this.
            folder = Path(weights_dir or Path(args.output_dir, "_served"))
            key = api_key or os.environ.get("VLLM_API_KEY")
            self.sampler = ServerSampler(config, server_url, key, folder, sender=args.process_index == 0)
            self.sampler.check(self.temperature)
        self._sent_step: int | None = None
        self._draws: Counter[bool] = Counter()  # since the weights were sent, in training and in evaluation

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        # Resuming and load_best_model_at_end both change the weights without a step.
        self._sent_step = None
        try:
            return super().train(*arguments, **keywords)
        finally:
            self._sent_step = None

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.is_in_train:  # the caller may have loaded other weights
            self._sent_step = None
        return super().evaluation_loop(*arguments, **keywords)

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any) -> Any:
        if any(images or ()):
            raise RequestError("ExactGRPOTrainer takes text alone, and a prompt has an image.", "images")
        step, training = self.state.global_step, self._policy.training
        if self._sent_step != step:
            self.sampler.load(served_weights(self._policy))
            self.accelerator.wait_for_everyone()
            self._sent_step = step
            self._draws.clear()
        entropy = [self.args.seed, step, training, self._draws[training], self.args.process_index]
        self._draws[training] += 1
        seeds = np.random.SeedSequence(entropy).generate_state(len(prompt_ids), np.uint64) >> np.uint64(11)
        settings = {
            "temperature": self.temperature,
            "max_tokens": self.max_completion_length,
            "stop_token_ids": [token for token in self.eos_token_ids if token is not None],
            "ignore_eos": True,  # the trainer's end tokens count, and not the server's
        }
        rollouts = self.sampler.sample(prompt_ids, seeds.tolist(), settings)
        return [each.token_ids for each in rollouts], [each.logprobs for each in rollouts], None

    def _score(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        labels = input_ids.masked_fill(attention_mask == 0, -100)
        labels[:, :-logits_to_keep] = -100
        asked = {"logprobs_temperature": self.temperature, "output_router_logits": compute_aux_loss}
        parts = (torch.split(x, batch_size or len(x)) for x in (input_ids, attention_mask, labels))
        outputs = [
            model(input_ids=ids, attention_mask=mask, labels=scored, **asked)
            for ids, mask, scored in zip(*parts, strict=True)
        ]
        logprobs = torch.cat([output.logprobs[:, -logits_to_keep:] for output in outputs])
        entropy = torch.cat([output.entropy[:, -logits_to_keep:] for output in outputs])
        aux_loss = torch.stack([output.aux_loss for output in outputs]).mean() if compute_aux_loss else None
        return logprobs, entropy if compute_entropy else None, aux_loss

    def _log_gap(self, largest: float, mean: float) -> None:
        super()._log_gap(largest, mean)
        if largest:
            logger.warning("The sampler's logprobs differ from the trainer's by up to %g.", largest)
