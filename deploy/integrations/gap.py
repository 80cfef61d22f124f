"""Logging the gap between the logprobs that a GRPO trainer samples by and those that it trains on."""

from typing import Any

import torch
from torch import Tensor

try:
    from trl.trainer.grpo_trainer import GRPOTrainer
except ModuleNotFoundError as error:
    raise ImportError("This trainer needs TRL. Install samebits with its `trl` extra.") from error

GAP = "sampling/sampling_logp_difference"  # TRL's name for it, which it logs only with vLLM


class GapLoggingTrainer(GRPOTrainer):
    """For a subclass whose `_generate_single_turn` gives logprobs."""

    _latest_logprobs: Tensor

    def _score(self, *arguments: Any, **keywords: Any) -> Any:
        return super()._get_per_token_logps_and_entropies(*arguments, **keywords)

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **keywords: Any) -> Any:
        scores = self._score(*arguments, **keywords)
        self._latest_logprobs = scores[0].detach()
        return scores

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)  # type: ignore[no-untyped-call]
        # If answers outlast an optimizer step, TRL has scored them under the weights that gave them.
        trained = inputs.get("old_per_token_logps", self._latest_logprobs)
        sampled = inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0
        gaps = (trained - inputs["sampling_per_token_logps"]).abs().masked_fill(~sampled, 0)
        gaps = gaps.nan_to_num(torch.inf, torch.inf)  # TRL leaves a NaN out of its logs
        own = torch.stack([gaps.max(), gaps.sum(), sampled.sum()])
        largest, totals, counts = self.accelerator.gather(own[None]).T.tolist()
        self._log_gap(max(largest), sum(totals) / max(sum(counts), 1))
        return loss

    def _log_gap(self, largest: float, mean: float) -> None:
        model: Any = self.model
        metrics = self._metrics["train" if model.training else "eval"]
        metrics[f"{GAP}/max"].append(largest)
        metrics[f"{GAP}/mean"].append(mean)
