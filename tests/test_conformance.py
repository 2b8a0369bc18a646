import warnings

import pytest
from helpers import configured

from commkit.config import OPS
from commkit.testing import check_backend


def conform(backend, exact, **variables):
    with configured(**variables), warnings.catch_warnings():
        warnings.simplefilter("error")
        return check_backend(backend, exact=exact)


def conform_deterministically():
    return conform(None, True, deterministic="yes")


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_deterministic_mode_equals_the_reference(cpu, size):
    assert cpu(size).run(conform_deterministically)[0] == sorted(OPS)


@pytest.mark.parametrize(("backend", "exact"), [("gloo:native", False), ("gloo:ordered", True)])
def test_gloo(cpu, backend, exact):
    assert cpu(3).run(conform, backend, exact)[0] == sorted(OPS)
