"""LLM serving that gives the same bits for the same request."""

from importlib import import_module
from typing import TYPE_CHECKING

from samebits import moved

if TYPE_CHECKING:
    from samebits.cluster.requests.params import SamplingParams, StructuredOutputsParams
    from samebits.deploy.offline.llm import LLM
    from samebits.deploy.offline.outputs import CompletionOutput, Logprob, RequestOutput
    from samebits.errors import RequestError, SamebitsError, StartupError
    from samebits.workers.training.model import TrainableModel
    from samebits.workers.training.packing import PackedBatch

# Loaded on first use: every module of the package passes through here, and `LLM` imports torch.
_HOMES = {
    "LLM": "deploy.offline.llm",
    "CompletionOutput": "deploy.offline.outputs",
    "Logprob": "deploy.offline.outputs",
    "PackedBatch": "workers.training.packing",
    "RequestError": "errors",
    "RequestOutput": "deploy.offline.outputs",
    "SamebitsError": "errors",
    "SamplingParams": "cluster.requests.params",
    "StartupError": "errors",
    "StructuredOutputsParams": "cluster.requests.params",
    "TrainableModel": "workers.training.model",
}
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
    "TrainableModel",
]


moved.install()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    return getattr(import_module(f"samebits.{_HOMES[name]}"), name)
