"""A few GRPO steps of real TRL on a tiny checkpoint."""

import os

import tokenizers
import transformers

from tests.support.checkpoints import tiny_checkpoint

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["CI"] = "1"  # TRL reads this when it would report, whereas the Hub read the other at its import

GAP = "sampling/sampling_logp_difference/max"
TEMPERATURE = 0.7


def numbers_tokenizer():
    """Each token is its own id, written out."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(384)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def high_ids(completion_ids, **_):
    return [sum(ids) / len(ids) / 384 for ids in completion_ids]


def grpo(kind, model, folder, settings=None, **keywords):
    """`model` may be a family. A tenth of the tokens end an answer, so that the answers' lengths differ."""
    import datasets
    import trl

    usual = {
        "use_cpu": True,
        "max_steps": 2,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_generations": 4,
        "max_completion_length": 6,
        "temperature": TEMPERATURE,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "pad_to_multiple_of": None,
    }
    trainer = kind(
        model=str(tiny_checkpoint(model)) if isinstance(model, str) else model,
        reward_funcs=high_ids,
        args=trl.GRPOConfig(str(folder), **usual | (settings or {})),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["5 6 7 8 9", "10", "11 12", "13 14 15"] * 2}),
        processing_class=numbers_tokenizer(),
        **keywords,
    )
    trainer.eos_token_ids = list(range(2, 384, 10))
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
