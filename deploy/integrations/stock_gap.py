"""Stock TRL with its own gap measured, to compare with. It samples and trains just as GRPOTrainer does."""

from typing import Any

import torch
from torch import Tensor

from samebits.deploy.integrations.gap import GapLoggingTrainer


class MeasuredGRPOTrainer(GapLoggingTrainer):
    """TRL drops the logits that transformers' `generate` samples by, so this reads them on their way."""

    def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
        steps: list[Tensor] = []

        def keep(module: Any, inputs: Any, output: Any) -> None:
            steps.append((output.logits[:, -1].float() / self.temperature).log_softmax(-1))

        policy: Any = self.model
        generate: Any = super()._generate_single_turn
        with getattr(policy, "get_base_model", lambda: policy)().register_forward_hook(keep):
            answers, _, mask = generate(*arguments, **keywords)
        logprobs = [
            torch.stack([table[row, token] for table, token in zip(steps, answer, strict=False)]).tolist()
            for row, answer in enumerate(answers)
        ]
        return answers, logprobs, mask
