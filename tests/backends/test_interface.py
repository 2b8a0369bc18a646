"""CommBackend, as a reader, an editor and a type checker see it."""

import inspect
import subprocess
import sys

import pytest

import commkit
from commkit.core.catalog import FUNCTIONS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_method_has_its_functions_signature_less_backend(name):
    method, function = vars(commkit.CommBackend)[name], getattr(commkit, name)
    ours, theirs = inspect.signature(method), inspect.signature(function)
    wanted = [each for each in theirs.parameters.values() if each.name != "backend"]
    assert list(ours.parameters.values())[1:] == wanted
    assert ours.return_annotation == theirs.return_annotation
    assert method.__doc__ and function.__doc__


CALLER = """
from torch import Tensor
import commkit

def layer(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    backend = commkit.get_global_backend()
    backend.all_reduse(x)  # type: ignore[attr-defined]
    backend.all_gather(x, dim="last")  # type: ignore[arg-type]
    out = commkit.all_reduce_rms_norm(x, weight)
    return (
        backend.all_reduce(x),
        out.norm,
        out.residual,
        out.quant,  # type: ignore[return-value]
    )
"""


def test_a_type_checker_knows_the_ops_and_their_results():
    """Each `type: ignore` above is an error that it must find."""
    command = sys.executable, "-m", "mypy", "--warn-unused-ignores", "--follow-imports=silent"
    done = subprocess.run(
        [*command, "--config-file=", "-c", CALLER], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
