"""Kimi K2: DeepSeek-V3's model under another name."""

from dataclasses import replace

from samebits.workers.models.families import deepseek_v3

FAMILY = replace(deepseek_v3.FAMILY, model_type="kimi_k2")
