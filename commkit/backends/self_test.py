"""A provider is used only after it has moved known values between the real peers."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence

import torch

from commkit.backends.base import CommBackend
from commkit.core.call import Call, Runner
from commkit.core.shapes import split_evenly
from commkit.errors import UnsupportedError
from commkit.group.group import Group
from commkit.kernels import loader
from commkit.memory.workspace import Workspace

_ELEMENTS = 2048
_MIXED_CALLS, _MIXED_ROWS, _MIXED_COLUMNS = 3000, (1, 5, 300), 1032
_SECONDS = 10.0  # all ranks start together, so a longer wait means that stores are lost


def known_call(ranks: int) -> Call:
    return Call("all_reduce", torch.bfloat16, ranks, 1, _ELEMENTS)


def check_known_answer(
    group: Group, bind: Callable[[], Sequence[Runner]], workspace: Workspace | None = None
) -> None:
    """Collective. Each runner that `bind` returns must run `known_call`."""
    pattern = torch.arange(_ELEMENTS)

    def term(rank: int) -> torch.Tensor:
        return (pattern + pattern // 7 * rank) % 4  # sums are exact in bf16 in any order

    def run_all(runners: Sequence[Runner]) -> None:
        expected = torch.stack([term(rank) for rank in range(group.size)]).sum(0)
        for run in runners:
            x = term(group.rank).to(group.device, torch.bfloat16)
            out = torch.full_like(x, torch.nan)
            run(x, out)
            if not torch.equal(out.cpu().float(), expected.float()):
                raise UnsupportedError("known values gave a wrong sum, or never arrived")

    _try(group, bind, run_all, workspace)


def check_mixed_calls(group: Group, provider: CommBackend, workspace: Workspace | None) -> None:
    """Collective. Thousands of sums, gathers and scatters in a row, for faults that are rare."""
    kinds = []
    for rows in _MIXED_ROWS:
        total = Call("all_reduce", torch.bfloat16, group.size, rows, _MIXED_COLUMNS)
        kinds += [(total, algorithm) for algorithm in provider.algorithms]
        for op in ("token_all_gather", "token_reduce_scatter"):
            kinds.append((total.part(op, counts=split_evenly(rows, group.size)), kinds[0][1]))

    def term(rank: int) -> torch.Tensor:
        shape, generator = (2 * max(_MIXED_ROWS), _MIXED_COLUMNS), torch.Generator()
        return torch.randint(4, shape, generator=generator.manual_seed(rank))

    def run_all(runners: Sequence[Runner]) -> None:
        sums = functools.reduce(torch.add, map(term, range(group.size)))
        terms, sums = (x.to(group.device, torch.bfloat16) for x in (term(group.rank), sums))
        wrong, alike = torch.zeros((), dtype=torch.int64, device=group.device), random.Random(0)
        for _ in range(_MIXED_CALLS):
            which, first = alike.randrange(len(kinds)), alike.randrange(max(_MIXED_ROWS))
            call = kinds[which][0]
            x, expected = (table[first : first + call.rows] for table in (terms, sums))
            if call.counts:
                ours = expected.split(list(call.counts))[group.rank]
                x, expected = (x, ours) if call.adds else (ours, expected)
            out = torch.full_like(expected, torch.nan)
            runners[which](x, out)
            wrong += (out != expected).any()
        if wrong:
            raise UnsupportedError(f"{int(wrong)} of {_MIXED_CALLS} calls gave wrong values")

    _try(group, lambda: [provider.bind(*kind, group) for kind in kinds], run_all, workspace)


def _try(
    group: Group,
    bind: Callable[[], Sequence[Runner]],
    test: Callable[[Sequence[Runner]], None],
    workspace: Workspace | None,
) -> None:
    def load() -> Sequence[Runner]:
        with loader.together(group):
            return bind()

    with _on_trial(workspace, group) if workspace else contextlib.nullcontext():
        runners = group.bootstrap.vote("loading kernels", load)
        group.bootstrap.vote("the self-test", lambda: test(runners))


@contextlib.contextmanager
def _on_trial(workspace: Workspace, group: Group) -> Iterator[None]:
    if group.in_use:  # a fault of the caller's own calls must not be taken for the provider's
        group.wait_for_device()
    group.require_healthy()
    workspace.trial_seconds = min(_SECONDS, group.config.timeout)
    try:
        yield
    except UnsupportedError:
        workspace.reset()  # other providers share it
        raise
    finally:
        workspace.trial_seconds = None
