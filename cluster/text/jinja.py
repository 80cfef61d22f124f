"""One Jinja template in transformers' sandbox, with a date that can be pinned."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from jinja2 import TemplateSyntaxError

from samebits.errors import StartupError

# transformers would take a variable of one of these names for an argument of its own.
_RESERVED = frozenset(
    {"chat_template", "continue_final_message", "conversations", "messages", "return_assistant_tokens_mask"}
)


class Jinja:
    """This is the renderer behind `apply_chat_template`.

    That method drops a null `content`, and would let a request's variables replace the template.
    """

    def __init__(self, source: str, named_tokens: Mapping[str, str], today: date | None) -> None:
        from transformers.utils import (
            chat_template_utils,
        )  # slow to import, so only where there is a template

        self._library: Any = chat_template_utils
        try:
            self._library.render_jinja_template([], chat_template=source)
        except TemplateSyntaxError as error:
            raise StartupError(
                f"Line {error.lineno} of the chat template is not valid Jinja ({error.message}). "
                "Correct it, or give another with --chat-template."
            ) from None
        self._named_tokens = named_tokens
        self._today = today
        # Compiled templates are cached by their source. The comment gives each date a template of its own.
        self._source = f"{{# {today} #}}\n{source}" if today else source

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        if self._today:  # a variable cannot be a function, and the cache may have dropped the template
            self._library._compile_jinja_template(self._source).globals["strftime_now"] = self._today.strftime
        context = {**self._named_tokens, **{name: variables[name] for name in variables.keys() - _RESERVED}}
        [text], _ = self._library.render_jinja_template([messages], chat_template=self._source, **context)
        return str(text)
