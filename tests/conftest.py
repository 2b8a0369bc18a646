import pytest
import torch

from commkit.testing import Ranks

# A broken kernel should fail a test, not hold it for ten minutes.
ENV = {"COMMKIT_TIMEOUT": "60"}


def pytest_addoption(parser):
    parser.addoption("--sim-scale", type=int, default=1, help="run the simulator N times as long")


def pytest_collection_modifyitems(items):
    if not torch.cuda.device_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def pools():
    running = {}
    yield running
    for ranks in running.values():
        ranks.close()


def _reused(pools, device):
    def get(size):
        if (size, device) not in pools:
            pools[size, device] = Ranks(size, device=device, env=ENV)
        return pools[size, device]

    return get


@pytest.fixture
def cpu(pools):
    """cpu(W) is W ranks without a GPU, shared by all tests."""
    return _reused(pools, "cpu")


@pytest.fixture
def gpu(pools):
    """Idle ranks give their cached memory back, or the pools together would fill the GPU."""
    yield _reused(pools, "cuda")
    for ranks in pools.values():
        if ranks.device == "cuda" and ranks._pipes:
            ranks.run(torch.cuda.empty_cache)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def ranks(request):
    """Each of the two."""
    return request.getfixturevalue(request.param)
