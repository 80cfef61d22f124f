import pytest

from samebits.cluster.text.intake import Intake
from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import SMOLLM2


@pytest.fixture(scope="session")
def intake():
    return Intake(locate(SMOLLM2, weights=False))
