"""Runs a schedule of copies through host memory on the caller's stream and one beside it."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from commkit.core import cuda, torch_private
from commkit.core.call import Call, Runner
from commkit.group.group import Group
from commkit.group.resource import Resource
from commkit.kernels.copies import Copy, Round, Span, schedule
from commkit.kernels.launcher import launcher_of
from commkit.kernels.specs.pinned import barrier_plan, sum_call, sum_plan
from commkit.memory.pinned import pinned_workspace


def _address(span: Span, buffers: Sequence[int]) -> int:
    return buffers[span.buffer] + span.offset


def _copy_all(copies: list[Copy], buffers: Sequence[int], stream: object) -> None:
    for copy in copies:
        target, source = _address(copy.target, buffers), _address(copy.source, buffers)
        cuda.call("cuMemcpyAsync", target, source, copy.source.nbytes, stream)


class CopyEngines(Resource):
    def __init__(self, group: Group) -> None:
        self._group = group
        with cuda.context(group.device):
            self._side_stream = cuda.new_stream()
            untimed = cuda.bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._event = cuda.call("cuEventCreate", untimed)

    def bind(self, call: Call) -> Runner:
        group, launcher = self._group, launcher_of(self._group)
        workspace = pinned_workspace(group)
        barrier = launcher.binder(barrier_plan(launcher.target), workspace)(call)
        dtype = call.dtype if call.adds else torch.uint8
        sum_binder = launcher.binder(sum_plan(dtype, launcher.target))
        # At the first run, since `prepare` binds calls far larger than any that is made.
        own_schedule = cache(partial(schedule, call, group.rank))

        @cache
        def adder(addends: int, nbytes: int) -> Runner:
            return sum_binder(sum_call(call, addends, nbytes))

        def run(x: Tensor, out: Tensor) -> None:
            steps, scratch_bytes = own_schedule()
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=group.device)
            buffers = *workspace.window.host_addresses, *map(Tensor.data_ptr, (x, out, scratch))
            stream = torch_private.current_stream(group.device.index)
            with cuda.context(group.device):
                for step in steps:
                    if isinstance(step, Round):
                        self._copy(step, buffers, stream)
                        barrier([(_address(span, buffers), span.nbytes) for span in step.received])
                    else:
                        addends = [_address(span, buffers) for span in step.addends]
                        output = _address(step.output, buffers)
                        if addends != [output]:
                            adder(len(addends), step.output.nbytes)(addends, output)

        return run

    def _copy(self, step: Round, buffers: Sequence[int], stream: int) -> None:
        """One stream for each direction, since each has its own engine."""
        if not (step.up and step.down):
            _copy_all(step.up or step.down, buffers, stream)
            return
        self._follow(self._side_stream, stream)
        _copy_all(step.up, buffers, self._side_stream)
        _copy_all(step.down, buffers, stream)
        self._follow(stream, self._side_stream)

    def _follow(self, waiting: object, awaited: object) -> None:
        cuda.call("cuEventRecord", self._event, awaited)
        cuda.call("cuStreamWaitEvent", waiting, self._event, 0)

    def close(self) -> None:
        with cuda.context(self._group.device):
            cuda.call("cuEventDestroy", self._event)
            cuda.call("cuStreamDestroy", self._side_stream)
