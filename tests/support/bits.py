"""Comparing tensors as integers: float equality would accept -0 for +0."""

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _differences(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{a.dtype} {a.shape} against {b.dtype} {b.shape}"
    a, b = a.cpu().contiguous(), b.cpu().contiguous()
    integers = _INTEGERS[a.element_size()]
    # The arithmetic does not say which NaN a result holds.
    return (a.view(integers) != b.view(integers)) & ~(a.isnan() & b.isnan())


def same_bits(a, b):
    return not _differences(a, b).any()


def assert_same_bits(a, b):
    places = _differences(a, b).nonzero()
    if len(places):
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{len(places)} of {a.numel()} elements differ, first at {first}: "
            f"{a[first].item()!r} against {b[first].item()!r}"
        )
