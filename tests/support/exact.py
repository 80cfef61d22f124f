"""transformers' own models, and their logprobs for an engine's answers."""

import torch
import transformers

from samebits import make_exact, token_logprobs
from tests.support.checkpoints import tiny_checkpoint
from tests.support.rollouts import TEMPERATURES


def stock_model(family, dtype=torch.float32, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family), dtype=dtype, **changes)


def exact_model(family, dtype=torch.float32):
    return make_exact(stock_model(family, dtype))


def multimodal_model(family):
    """A Qwen3.5 text model, beside a random vision tower."""
    text = stock_model(family)
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 256}
    parts = {"text_config": text.config.to_dict(), "vision_config": vision}
    kind, tied = family.removesuffix("_text"), text.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(kind, **parts, tie_word_embeddings=tied)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model


def with_lora(model, **settings):
    """B is random, so that the adapter changes the model."""
    import peft

    torch.manual_seed(0)
    usual = {"r": 4, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def padded(rollouts, side="right", device="cpu"):
    """The model's inputs, and labels that mark the answers."""

    def table(rows, filler):
        rows = [torch.tensor(row, device=device) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, True, filler, side)

    pairs = list(zip(rollouts.prompts, rollouts.answers, strict=True))
    inputs = {
        "input_ids": table([prompt + answer for prompt, answer in pairs], 0),
        "attention_mask": table([[1] * len(prompt + answer) for prompt, answer in pairs], 0),
    }
    return inputs, table([[-100] * len(prompt) + answer for prompt, answer in pairs], -100)


def answer_logprobs(model, rollouts, side="right", device="cpu"):
    inputs, labels = padded(rollouts, side, device)
    logprobs = token_logprobs(model(**inputs).logits[:, :-1], inputs["input_ids"][:, 1:], TEMPERATURES)
    return logprobs[labels[:, 1:] != -100]
