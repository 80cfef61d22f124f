import itertools
import shutil

import pytest

from tests.support.checkpoints import edit_config, tiny_checkpoint


@pytest.fixture
def copy_of(tmp_path):
    """Makes a copy of a family's checkpoint, with changes to its configuration."""
    numbers = itertools.count()

    def copy(family, **changes):
        folder = shutil.copytree(tiny_checkpoint(family), tmp_path / f"copy{next(numbers)}")
        edit_config(folder, **changes)
        return folder

    return copy
