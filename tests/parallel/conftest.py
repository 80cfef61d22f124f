import pytest

from tests.parallel.crew import Crew


@pytest.fixture(scope="package")
def crew():
    crew = Crew()
    yield crew
    crew.dismiss()
