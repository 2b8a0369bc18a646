import contextlib
import warnings
from unittest import mock

import pytest
import torch
from helpers import (
    check_many_tokens,
    check_the_two_halves,
    configured,
    device,
    edge_problems,
    full,
    rank,
    size,
)
from torch.utils._python_dispatch import TorchDispatchMode

import commkit
from commkit import CommTimeoutError
from commkit.cases.problem import EXAMPLES, Problem
from commkit.testing import check_backend


def conform(backend, exact, **variables):
    with configured(**variables), warnings.catch_warnings():
        warnings.simplefilter("error")
        return check_backend(backend, exact=exact)


def conform_deterministically():
    return conform(None, True, deterministic="yes")


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_deterministic_mode_equals_the_reference(cpu, size):
    assert cpu(size).run(conform_deterministically)[0] == sorted(EXAMPLES)


@pytest.mark.parametrize(("backend", "exact"), [("gloo:native", False), ("gloo:ordered", True)])
def test_gloo(cpu, backend, exact):
    assert cpu(3).run(conform, backend, exact)[0] == sorted(EXAMPLES)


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


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def switched(switch, on, off):
    switch(on)
    try:
        yield
    finally:
        switch(off)


STATES = {
    "default device": lambda: torch.device("cuda" if device() == "cuda" else "meta"),
    "default dtype": lambda: switched(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast(device()),
    "dispatch mode": Passive,
}


def conform_under(state):
    with configured(deterministic=1):
        with STATES[state]():
            served = check_backend(None, exact=True)
            route = commkit.explain("all_reduce", (8,), torch.bfloat16).backend
        assert commkit.all_reduce(full(1))[0] == 2  # what was set up in there serves outside too
    with configured(deterministic=1):
        commkit.all_reduce(full(1))
        return served, route == commkit.explain("all_reduce", (8,), torch.bfloat16).backend


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_callers_global_state_changes_nothing(request, kind, state):
    assert (
        request.getfixturevalue(kind)(2).run(conform_under, state) == [(sorted(EXAMPLES), True)] * 2
    )


def quantised_edges():
    for problem in edge_problems(size(), device()):
        problem.check(rank(), problem.run(rank(), None, "gloo:ordered"))


@pytest.mark.parametrize("kind", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_quantiser_on_zeros_and_extremes(request, kind):
    request.getfixturevalue(kind)(2).run(quantised_edges)
