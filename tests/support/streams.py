"""Putting a stream back together, as a client does."""

import json


def events(response):
    assert response.status_code == 200, response.text
    *chunks, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def joined(chunks):
    """The choices of a stream, in the unstreamed form."""
    choices = {}
    for piece in (choice for chunk in chunks for choice in chunk["choices"]):
        choice = choices.setdefault(piece.pop("index"), {})
        assert choice.get("finish_reason") is None, "A piece came after the last."
        if "delta" in piece:
            piece["message"] = piece.pop("delta")
            calls = choice.setdefault("message", {}).setdefault("tool_calls", [])
            for call in piece["message"].pop("tool_calls", []):
                if (index := call.pop("index")) == len(calls):
                    calls.append({})
                _extend(calls[index], call)
        _extend(choice, piece)
    return [without_blanks(choices[index] | {"index": index}) for index in sorted(choices)]


def without_blanks(value):
    """A field that no chunk had is null or empty in an unstreamed answer."""
    if not isinstance(value, dict):
        return value
    return {name: without_blanks(each) for name, each in value.items() if each not in (None, "", [])}


def _extend(whole, piece):
    for name, value in piece.items():
        if whole.get(name) is None:
            whole[name] = value
        elif isinstance(value, dict):
            _extend(whole[name], value)
        elif value is not None:
            whole[name] += value
