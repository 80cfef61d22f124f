"""LLM serving that gives the same bits for the same request."""

from importlib import import_module
from typing import TYPE_CHECKING

from samebits import moved

if TYPE_CHECKING:
    from samebits.cluster.requests.params import SamplingParams, StructuredOutputsParams
    from samebits.deploy.integrations.grpo import ExactGRPOTrainer as ExactGRPOTrainer
    from samebits.deploy.offline.llm import LLM, TokensPrompt
    from samebits.deploy.offline.outputs import CompletionOutput, Logprob, RequestOutput
    from samebits.errors import RequestError, SamebitsError, StartupError
    from samebits.workers.training.exact import make_exact, served_weights
    from samebits.workers.training.logprobs import token_logprobs
    from samebits.workers.training.model import TrainableModel
    from samebits.workers.training.packing import PackedBatch

# Loaded on first use: every module of the package passes through here, and `LLM` imports torch.
_HOMES = {
    "LLM": "deploy.offline.llm",
    "CompletionOutput": "deploy.offline.outputs",
    "ExactGRPOTrainer": "deploy.integrations.grpo",
    "Logprob": "deploy.offline.outputs",
    "PackedBatch": "workers.training.packing",
    "RequestError": "errors",
    "RequestOutput": "deploy.offline.outputs",
    "SamebitsError": "errors",
    "SamplingParams": "cluster.requests.params",
    "StartupError": "errors",
    "StructuredOutputsParams": "cluster.requests.params",
    "TokensPrompt": "deploy.offline.llm",
    "TrainableModel": "workers.training.model",
    "make_exact": "workers.training.exact",
    "served_weights": "workers.training.exact",
    "token_logprobs": "workers.training.logprobs",
}
# Without ExactGRPOTrainer, so that `import *` does not need TRL.
__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "PackedBatch",
    "RequestError",
    "RequestOutput",
    "SamebitsError",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "TokensPrompt",
    "TrainableModel",
    "make_exact",
    "served_weights",
    "token_logprobs",
]


moved.install()


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("samebits.version").release()
    if name not in _HOMES:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    return getattr(import_module(f"samebits.{_HOMES[name]}"), name)
