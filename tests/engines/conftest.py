import pytest

from commkit.testing import Ranks
from engines.vllm_on_cpu import ENV, chosen_platform


@pytest.fixture(scope="package")
def engine():
    with Ranks(2, device="cpu", env=ENV) as ranks:
        assert ranks.run(chosen_platform)[0].endswith("CommkitPlatform")
        yield ranks
