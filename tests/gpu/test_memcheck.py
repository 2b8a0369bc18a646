"""compute-sanitizer's memcheck on two ranks. It does not run under MPS, so they take turns."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES
from commkit.testing import Ranks
from commkit.testing.conformance import check_cases

pytestmark = pytest.mark.gpu


def every_kernel():
    import torch
    from helpers import fused_cases

    import commkit

    sums = [Case("all_reduce", (n,)) for n in (1, 4099, 65536)] + [
        Case("fused_all_reduce", (2, 7168))
    ]
    halves = [
        Case(op, (3, 1031), counts=(3, 0)) for op in ("token_all_gather", "token_reduce_scatter")
    ]
    halves += [Case("all_gather", (3, width)) for width in (5, 64)]
    check_cases(
        [*sums, *halves, Case("all_to_all_single", (2, 37)), *fused_cases(2)], "ipc:one_shot"
    )
    for backend in ("ipc:two_shot", "ipc:staged"):
        check_cases([*sums, Case("all_to_all_single", (2, 37))], backend)
    for backend in ("pinned:one_shot", "pinned:two_shot", "pinned:copies"):
        check_cases([*sums, *halves[:2]], backend)
    for op in (
        "moe_dispatch_by_expert",
        "moe_combine_by_expert",
        "sharded_topk",
        "all_reduce_int8",
    ):
        check_cases(EXAMPLES[op].cases(2)[1:2])
    check_cases(halves + fused_cases(2)[6::6], "triton_rsag")
    x = commkit.empty((4099,), torch.bfloat16).fill_(1)
    assert commkit.all_reduce(x, backend="ipc:direct", out=x).unique().tolist() == [2]


def test_memcheck_is_clean():
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    options = ["--target-processes=all", "--report-api-errors=no", "--error-exitcode=9"]
    options += ["--kernel-name", "regex=commkit_|rsag_kernel"]
    path = os.pathsep.join(
        [*map(str, Path(__file__).parents[1:3]), os.environ.get("PYTHONPATH", "")]
    )
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    done = subprocess.run(
        [sanitizer, *options, sys.executable, __file__], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, (
        done.stdout[-3000:] + done.stderr[-3000:]
    )


if __name__ == "__main__":
    from unittest import mock

    with mock.patch("commkit.testing.mps._CONTROL", "no-mps"), Ranks(2) as ranks:
        ranks.run(every_kernel)
