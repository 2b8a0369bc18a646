import warnings
from unittest import mock

import pytest
import torch
from helpers import check_many_tokens, check_the_two_halves, configured

from commkit import CommTimeoutError
from commkit.call import OPS
from commkit.cases import Problem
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


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_scatter_then_gather_is_the_all_reduce(cpu, size):
    cpu(size).run(check_the_two_halves, "gloo:ordered")


def test_8192_tokens(cpu):
    cpu(2).run(check_many_tokens, "gloo:ordered")


def conform_after_a_time_out():
    def poisoned(problem, rank, *_):
        return torch.full_like(problem.expected(rank), torch.nan)

    with (
        mock.patch.object(Problem, "run", poisoned),
        mock.patch("commkit.testing.conformance.synchronize", side_effect=CommTimeoutError("late")),
    ):
        try:
            check_backend(None)
        except (AssertionError, CommTimeoutError) as error:
            return type(error)


def test_a_time_out_is_not_reported_as_a_wrong_sum(cpu):
    assert cpu(2).run(conform_after_a_time_out) == [CommTimeoutError] * 2
