"""The parser of large bodies and the writer of large responses agree with the standard library."""

import json
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.cluster.http import chunks, parsing


def read(text, **how):
    try:
        return repr(json.loads(text, **how))
    except json.JSONDecodeError:
        return "refused"


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(st.lists(st.sampled_from([*"[],,, 01-.e\n", "12", "7,", '"1,2"', '{"a":[1,2]}']), max_size=10))
def test_any_array_is_read_or_refused_alike(parts):
    text = f"[{''.join(parts)}]"
    assert read(text, cls=parsing._Interruptible) == read(text)


@pytest.mark.parametrize("end", ["]", ",]", ",,1]", ".5]", ',"a",3,4]', " 1]", ""])
def test_ids_beyond_one_slice(end):
    text = json.dumps(list(range(30_000)))[:-1] + end
    assert read(text, cls=parsing._Interruptible) == read(text)


@pytest.mark.parametrize("count", [0, 1, 32, 33, 8192, 8193, 20_000])
def test_fragments_join_to_the_json(count):
    ids, text = list(range(count)), ('"é🙂\n' * count)[:count]
    lazy = {"a": array("I", ids), "b": chunks.Rows((list, ([],)), (list, (ids,))), "c": iter([{}, text, ids])}
    assert json.loads(b"".join(chunks.fragments(lazy))) == {"a": ids, "b": ids, "c": [{}, text, ids]}
