"""PEFT's adapter_config.json. Importing this does not import torch."""

import math
import re
from pathlib import Path

from samebits.errors import StartupError
from samebits.workers.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from samebits.workers.models.settings import Settings

# These are read here, are told by the tensors' names, or matter only in training. Any other must be unset.
_KNOWN = {
    *("alpha_pattern", "lora_alpha", "r", "rank_pattern", "use_rslora"),
    *("base_model_name_or_path", "init_lora_weights", "peft_type", "revision", "task_type"),
    *("bias", "ensure_weight_tying", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("modules_to_save", "target_modules", "target_parameters"),
    *("auto_mapping", "eva_config", "inference_mode", "lora_dropout", "megatron_core", "peft_version"),
    *("qalora_group_size", "runtime_config"),
}
# Others, such as PiSSA, also change the base's weights.
_PLAIN_INITS = (True, "gaussian", "eva", "orthogonal")
_MERGE = "Use plain LoRA, or merge the adapter with PEFT's merge_and_unload and serve the result."


class AdapterConfig:
    """Refuses all that is not plain LoRA."""

    def __init__(self, folder: Path) -> None:
        self._settings = given = Settings(folder / ADAPTER_CONFIG, read_json(folder / ADAPTER_CONFIG))
        plain = {"peft_type": ["LORA"], "task_type": ["CAUSAL_LM"], "init_lora_weights": _PLAIN_INITS}
        for key, value in given.values.items():
            if value and (key not in _KNOWN or value not in plain.get(key, [value])):
                given.refuse(key, _MERGE)
        self._rank, self._alpha = given.integer("r", 8), given.number("lora_alpha", 8, zero=True)
        self._stabilized = given.flag("use_rslora")
        ranks, alphas = given.section("rank_pattern"), given.section("alpha_pattern")
        self._ranks = {_pattern(ranks, key): ranks.integer(key) for key in ranks.values}
        self._alphas = {_pattern(alphas, key): alphas.number(key, zero=True) for key in alphas.values}
        self._parameters = given.values.get("target_parameters") or []
        if not isinstance(self._parameters, list):
            given.invalid("target_parameters", "a list of names")
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise StartupError(
                f"{folder} has {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS}. Save the adapter as safetensors."
            )

    def base(self) -> tuple[str, str | None]:
        """The name and the revision of the model that it was trained on."""
        name, revision = map(self._settings.values.get, ("base_model_name_or_path", "revision"))
        if not (name and isinstance(name, str)):
            self._settings.invalid("base_model_name_or_path", "the base model's folder or name")
        return name, str(revision) if revision else None

    def scale(self, module: str, parameter: str, rank: int) -> float:
        """Of the factors of that rank on a module's parameter, which are named as PEFT names them."""
        whole = f"{module}.{parameter}"
        by_itself = parameter != "weight" or any(f".{whole}".endswith(f".{key}") for key in self._parameters)
        target = whole if by_itself else module
        ranks = {value for key, value in self._ranks.items() if key.match(target)} or {self._rank}
        alphas = {value for key, value in self._alphas.items() if key.match(target)} or {self._alpha}
        if rank not in ranks:
            raise StartupError(
                f"The adapter of {target} has rank {rank}, and r and rank_pattern in {self._settings.path} "
                f"give it {min(ranks)}. Use the file that was saved with the adapter."
            )
        if len(alphas) > 1:  # PEFT takes the first, but sorts the keys as it saves them
            self._settings.invalid("alpha_pattern", f"such that only one key matches {target}")
        return alphas.pop() / (math.sqrt(rank) if self._stabilized else rank)


def _pattern(patterns: Settings, key: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({key})$")
    except re.error as error:
        raise StartupError(
            f"{patterns.prefix}{key} in {patterns.path} is no regular expression ({error}). Correct it."
        ) from None
