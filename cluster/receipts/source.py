"""What a server was started from. It explains a difference, and decides no token."""

import hashlib
from dataclasses import dataclass

from samebits.cluster.options.front import FrontOptions
from samebits.workers.models.description import ModelDescription


@dataclass(frozen=True, kw_only=True)
class Source:
    """None means that the server had none."""

    commit: str | None = None
    configuration_sha256: str | None = None
    tokenizer_sha256: str | None = None
    chat_template_sha256: str | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None


def source_of(
    model: ModelDescription, front: FrontOptions, tokenizer_json: str | None, chat_template: str | None
) -> Source:
    return Source(
        commit=model.commit,
        configuration_sha256=_sha256(model.spec.canonical()),
        tokenizer_sha256=_sha256(tokenizer_json),
        chat_template_sha256=_sha256(chat_template),
        reasoning_parser=front.reasoning_parser,
        tool_call_parser=front.tool_call_parser,
    )


def _sha256(text: str | None) -> str | None:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest() if text else None
