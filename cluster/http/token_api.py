"""vLLM's /inference/v1/generate: token ids in, and token ids out."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import PrivateAttr

from samebits.cluster.http.bodies import Body, ForModel, Ids, StreamOptions, Whole
from samebits.cluster.http.choices import Json, SharedFields, finite, top
from samebits.cluster.http.chunks import rows
from samebits.cluster.requests.answer import Answer, Piece
from samebits.cluster.requests.intake import Intake, PromptText
from samebits.cluster.requests.params import SamplingParams
from samebits.cluster.text.tokenizer import Tokenizer, numbered
from samebits.workers.messages import TokenLogprobs


class TokensBody(Body):
    """A request's `sampling_params`. `GenerateBody.flattened` adds the rest of the request."""

    prompt_field = "token_ids"

    logprobs: Whole | None = None
    detokenize: bool | None = None
    output_kind: Any = None  # how vLLM's engine hands its front the answer
    routed_experts_prompt_start: Whole | None = None  # trims only the experts that vLLM can report

    _token_ids: list[int] = PrivateAttr()
    _request_id: str | None = PrivateAttr()

    def prompts(self, intake: Intake) -> list[PromptText | list[int]]:
        return [self._token_ids]

    def sampling_params(self, intake: Intake) -> SamplingParams:
        needs_text = bool(self.stop) and self.detokenize is not False
        return self._params(intake, logprobs=self.logprobs, detokenize=needs_text)


class GenerateBody(ForModel):
    token_ids: Ids
    sampling_params: TokensBody
    request_id: str | None = None
    output_mode: Literal["tokens"] | None = None

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    invariant: bool | None = None
    return_receipt: bool | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = None
    priority: Any = None

    def flattened(self) -> TokensBody:
        self.refuse_unknown_fields()
        shared = GenerateBody.model_fields.keys() & TokensBody.model_fields.keys()
        given = {name: value for name in shared if (value := getattr(self, name)) is not None}
        body = self.sampling_params.model_copy(update=given)
        body._token_ids, body._request_id = self.token_ids, self.request_id
        return body


class TokenChoices(SharedFields):
    id_prefix = "gen"
    object_name = "generation"

    def __init__(self, body: TokensBody, tokenizer: Tokenizer | None, exchange_id: str) -> None:
        super().__init__(body, tokenizer)
        self.labels = {"request_id": body._request_id or exchange_id, "output_mode": "tokens"}
        self._scored = body.logprobs is not None

    def choice(self, index: int, answer: Answer, piece: Piece) -> Json:
        choice = self._fields(index, answer, piece) | {"token_ids": piece.token_ids, "sampling_mask": None}
        if self._scored:
            choice["logprobs"] = {"content": rows(_content, piece.token_ids, piece.logprobs)}
        return choice


def _content(token_ids: Sequence[int], entries: Sequence[TokenLogprobs]) -> list[Json]:
    content = []
    for own, entry in zip(token_ids, entries, strict=True):
        candidates = {own: _candidate(own, entry.logprob, None)}
        for rank, (token_id, logprob) in enumerate(top(entry), 1):
            candidates[token_id] = _candidate(token_id, logprob, rank)
        content.append(candidates[own] | {"top_logprobs": list(candidates.values())})
    return content


def _candidate(token_id: int, logprob: float, rank: int | None) -> Json:
    """Clients that were written for vLLM before 0.32 read `token`."""
    return {"token_id": token_id, "token": numbered(token_id), "logprob": finite(logprob), "rank": rank}
