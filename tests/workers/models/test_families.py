"""A family is one module."""

import pkgutil
from importlib import import_module

from samebits.workers.models import families
from samebits.workers.models.families.registry import FAMILIES
from tests.support import checkpoints


def test_each_module_is_registered_under_its_own_name():
    names = {module.name for module in pkgutil.iter_modules(families.__path__)} - {"base", "registry"}
    assert {name: import_module(f"{families.__name__}.{name}").FAMILY for name in names} == FAMILIES


def test_each_family_has_a_tiny_checkpoint():
    """The tests of accuracy, recordings, layouts and training run on those."""
    # transformers cannot write kimi_k2, which test_spec.py shows to be deepseek_v3.
    assert FAMILIES.keys() - {"kimi_k2"} <= set(checkpoints.FAMILIES)
