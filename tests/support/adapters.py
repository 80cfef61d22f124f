"""LoRA adapters as PEFT saves them."""

import torch

from tests.support.exact import stock_model, with_lora


def saved_adapter(family, folder, **settings):
    """Returns the model. Whatever it trains differs from the base."""
    model = with_lora(stock_model(family), **settings)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_" not in name:
                parameter.mul_(1.1)
    model.save_pretrained(folder)
    return model
