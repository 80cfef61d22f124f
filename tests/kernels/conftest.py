import pytest
import torch

from samebits.kernels.sets import kernel_set


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request):
    """An invariant kernel set."""
    return kernel_set(torch.device(request.param), invariant=True)


@pytest.fixture
def stock():
    return kernel_set(torch.device("cpu"), invariant=False)


@pytest.fixture(autouse=True)
def _seed_and_restore_threads():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
