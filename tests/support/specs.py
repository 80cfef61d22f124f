"""Specs as a later release might have them."""

from dataclasses import make_dataclass


def with_new_field(part, name, *, default, value):
    """A copy of a spec, or of a part of one, whose class has gained a field."""
    fields = [(name, type(value), default)]
    grown = make_dataclass(type(part).__name__, fields, bases=(type(part),), frozen=True, kw_only=True)
    return grown(**vars(part), **{name: value})
