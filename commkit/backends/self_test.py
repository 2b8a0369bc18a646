"""A provider is used only after it has moved known values between the real peers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from commkit.call import Call, Runner
from commkit.errors import UnsupportedError
from commkit.group.group import Group
from commkit.kernels import loader
from commkit.memory.workspace import Workspace

_ELEMENTS = 2048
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

    def run_all() -> None:
        expected = torch.stack([term(rank) for rank in range(group.size)]).sum(0)
        for run in runners:
            x = term(group.rank).to(group.device, torch.bfloat16)
            out = torch.full_like(x, torch.nan)
            run(x, out)
            if not torch.equal(out.cpu().float(), expected.float()):
                raise UnsupportedError("known values gave a wrong sum, or never arrived")

    def load() -> Sequence[Runner]:
        with loader.together(group):
            return bind()

    with _on_trial(workspace, group) if workspace else contextlib.nullcontext():
        runners = group.bootstrap.vote("loading kernels", load)
        group.bootstrap.vote("the self-test", run_all)


@contextlib.contextmanager
def _on_trial(workspace: Workspace, group: Group) -> Iterator[None]:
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
