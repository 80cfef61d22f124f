"""Values as Python or Gemma 4 writes them, rewritten as JSON a token at a time. Nothing is evaluated."""

import json
import re

GEMMA_QUOTE = '<|"|>'
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_MAX_DEPTH = 100  # well within Python's recursion limit, which would depend on the caller
_TOKEN = re.compile(
    r"""\s*(?:
        <\|"\|> (?P<raw>.*?) <\|"\|>
      | (?P<quote>"{3}|'{3}|"(?!"")|'(?!''))
        (?P<escaped>[^\\"']* (?:(?:\\.|(?!(?P=quote))["']) [^\\"']*)*) (?P=quote)
      | (?P<sign>[][(){},:=])
      | (?P<word>[^][(){},:="'<\s][^][(){},:="'<]*) (?P<key>(?=[:=]))?
    )""",
    re.DOTALL | re.VERBOSE,
)
_ESCAPE = re.compile(
    r"\\(?:u[0-9a-fA-F]{4}|(?P<code>x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"
    r'|(?P<octal>[0-7]{1,3})|.)|["\x00-\x1f]',
    re.DOTALL,
)
_PYTHON_ESCAPES = {"\\'": "'", "\\a": "\a", "\\v": "\v", "\\\n": ""}
_SIGNS = {"(": "[", ")": "]", ",": ", ", ":": ": ", "=": ": "}


def is_json(text: str) -> bool:
    try:
        # Numbers stay text, since converting a long one is slow. `int` refuses NaN and Infinity.
        json.loads(text, parse_int=str, parse_float=str, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read_literal(text: str, start: int = 0, keywords: bool = False) -> tuple[str, int] | None:
    """The value at `start` as JSON, and where it ends. With `keywords`, it is a call's `(key=value, ...)`."""
    parts: list[str] = []
    depth = 0
    while (token := _TOKEN.match(text, start)) and depth <= _MAX_DEPTH:
        part, start = _rewritten(token), token.end()
        if part in ("]", "}") and parts[-1:] == [", "]:
            parts.pop()
        parts.append(part)
        depth += (part in ("[", "{")) - (part in ("]", "}"))
        if depth <= 0:
            whole = "{" + "".join(parts[1:-1]) + "}" if keywords else "".join(parts)
            return (whole, start) if is_json(whole) else None
    return None


def whole_literal(text: str) -> str | None:
    literal = read_literal(text)
    return literal[0] if literal and not text[literal[1] :].strip() else None


def _rewritten(token: re.Match[str]) -> str:
    if sign := token["sign"]:
        return _SIGNS.get(sign, sign)
    if word := (token["word"] or "").rstrip():
        return PYTHON_CONSTANTS.get(word, word) if token["key"] is None else quoted(word)
    if token["quote"]:
        return '"' + _ESCAPE.sub(_json_escape, token["escaped"]) + '"'
    return quoted(token["raw"])


def _json_escape(escape: re.Match[str]) -> str:
    text = escape[0]
    if escape["code"] or escape["octal"]:
        text = chr(int(text[2:], 16) if escape["code"] else int(text[1:], 8))
    elif len(text) == 6 or (len(text) == 2 and text[1] in '"\\/bfnrt'):
        return text
    return json.dumps(_PYTHON_ESCAPES.get(text, text))[1:-1]  # in ASCII, since it may be half of a pair
