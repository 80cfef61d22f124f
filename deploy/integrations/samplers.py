"""Where a trainer's answers come from: an `LLM` in its own process, or a server."""

import json
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch
from torch import Tensor

from samebits.cluster.requests.params import SamplingParams
from samebits.deploy.offline.llm import LLM
from samebits.errors import SamebitsError, StartupError
from samebits.workers.training.binding import write_config
from samebits.workers.training.saving import CheckpointWriter

Weights = Iterable[tuple[str, Tensor]]
Settings = Mapping[str, Any]  # fields of SamplingParams, which a request's body has too

_OPEN_REQUESTS = 512  # for each process, under the usual limit of 1,024 open files
# A server would otherwise take these from its generation_config.json.
_UNTRUNCATED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class Rollout(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]  # after the temperature


class Sampler(Protocol):
    def load(self, weights: Weights) -> None:
        """Every process of the trainer calls it, and it goes through all the weights in each."""

    def sample(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], settings: Settings
    ) -> list[Rollout]: ...


def _failed(row: int, reason: str | None) -> SamebitsError:
    return SamebitsError(
        f"The answer to prompt {row} ended with finish_reason {reason!r}. With 'error' the logits were not "
        "finite, so lower the learning rate. With 'abort' someone paused the server."
    )


def _within(context: int, prompt: list[int], settings: Settings) -> Settings:
    """An answer ends with the context, as in vLLM. After a tool's reply, TRL asks for a whole one again."""
    room = max(context - len(prompt), 1)
    return {**settings, "max_tokens": min(settings.get("max_tokens") or room, room)}


class LocalSampler:
    """It starts with random weights, since the trainer's need not be those of any folder.

    If it `sleeps`, it holds the device's memory only from a `load` or a `sample` to the end of that `sample`.
    """

    def __init__(self, config: Any, options: Mapping[str, Any], *, sleeps: bool = False) -> None:
        fixed = {
            "invariant": True,
            "load_format": "dummy",
            "logprobs_mode": "processed_logprobs",
            "skip_tokenizer_init": True,
        }
        if given := sorted(fixed.keys() & options.keys()):
            raise StartupError(f"The trainer sets {given[0]} itself. Leave it out of llm_options.")
        self._folder = tempfile.TemporaryDirectory()
        write_config(config, Path(self._folder.name))
        self.llm = LLM(self._folder.name, **fixed, **options)
        self._sleeps = sleeps
        if sleeps:
            self.llm.sleep()

    def load(self, weights: Weights) -> None:
        self.llm.wake_up(["weights"])  # or each matrix would go to the device, back, and there again
        self.llm.update_weights(weights)

    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int], settings: Settings) -> list[Rollout]:
        self.llm.wake_up()
        fitted = [_within(self.llm.info.max_model_len, prompt, settings) for prompt in prompts]
        results = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [
                SamplingParams(seed=seed, logprobs=0, detokenize=False, **own)
                for seed, own in zip(seeds, fitted, strict=True)
            ],
            use_tqdm=False,
        )
        if self._sleeps:
            self.llm.sleep()
        rollouts = []
        for row, answer in enumerate(result.outputs[0] for result in results):
            if answer.finish_reason not in ("stop", "length"):
                raise _failed(row, answer.finish_reason)
            pairs = zip(answer.token_ids, answer.logprobs or (), strict=True)
            rollouts.append(Rollout(list(answer.token_ids), [table[own].logprob for own, table in pairs]))
        return rollouts


class ServerSampler:
    """Sends weights as a checkpoint under `folder`, which the server's nodes must have under that path.

    Only one of the trainer's processes is the `sender`.
    """

    def __init__(self, config: Any, url: str, api_key: str | None, folder: Path, *, sender: bool) -> None:
        if not url.startswith(("http://", "https://")):
            raise StartupError(f"server_url must be like http://127.0.0.1:8000, not {url!r}.")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._folder, self._sender = folder.absolute(), sender
        self._latest: Path | None = None
        self._fingerprint: str | None = None  # of the weights that this process sent
        with tempfile.TemporaryDirectory() as scratch:
            write_config(config, Path(scratch))
            self._writer = CheckpointWriter(Path(scratch))

    def check(self, temperature: float) -> None:
        """Refuses a server that is not invariant, or whose logprobs would leave out the temperature."""
        # Once all other tokens are removed, the processed logprob of the best is 0.
        reply = self._complete([0], {"max_tokens": 1, "temperature": 1.0, "top_k": 1, "seed": 0})
        if temperature != 1 and reply["choices"][0]["logprobs"]["token_logprobs"] != [0]:
            raise StartupError(
                f"{self._url} reports raw logprobs, which differ from a trainer's at temperature="
                f"{temperature}. Start it with --logprobs-mode processed_logprobs."
            )

    def load(self, weights: Weights) -> None:
        tensors = {name: (tensor.cpu(), tensor.dtype) for name, tensor in weights if self._sender}
        if not self._sender:
            return
        folder = self._folder / uuid.uuid4().hex
        self._writer.write(folder, tensors, torch.bfloat16)
        self._fingerprint = self._call("/update_weights", {"weight_dir": str(folder)})["system_fingerprint"]
        # Not before now, because a worker that restarts reads the folder of the latest update.
        if self._latest:
            shutil.rmtree(self._latest)
        self._latest = folder

    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int], settings: Settings) -> list[Rollout]:
        context = self._call("/v1/models")["data"][0]["max_model_len"]
        fitted = [
            _within(context, prompt, {**settings, "seed": seed})
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        with ThreadPoolExecutor(_OPEN_REQUESTS) as pool:
            replies = list(pool.map(self._complete, prompts, fitted))
        rollouts = []
        for row, reply in enumerate(replies):
            [choice] = reply["choices"]
            if self._fingerprint not in (None, reply["system_fingerprint"]):
                raise SamebitsError(
                    f"{self._url} answered with other weights than the trainer sent. It has restarted, or "
                    "someone else updates it."
                )
            if choice["finish_reason"] not in ("stop", "length"):
                raise _failed(row, choice["finish_reason"])
            rollouts.append(Rollout(choice["token_ids"], choice["logprobs"]["token_logprobs"]))
        return rollouts

    def _complete(self, prompt: list[int], settings: Settings) -> Any:
        asked = {"prompt": prompt, "invariant": True, "logprobs": 0, "return_token_ids": True}
        return self._call("/v1/completions", {**asked, **_UNTRUNCATED, **settings})

    def _call(self, route: str, body: Settings | None = None) -> Any:
        address, data = self._url + route, None if body is None else json.dumps(body).encode()
        try:
            with urlopen(Request(address, data, self._headers)) as response:
                return json.load(response)
        except HTTPError as error:
            raise SamebitsError(f"{address} gave {error.code}: {error.read().decode()}") from None
        except (OSError, HTTPException) as error:
            raise SamebitsError(f"Cannot reach {address}: {error}. Check that the server is up.") from None
