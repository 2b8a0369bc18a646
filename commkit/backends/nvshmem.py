"""NVSHMEM: commkit's kernels on its heap where peers are in reach, and its own collectives."""

import importlib.util
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from commkit.backends import cost
from commkit.backends.built_in import Admission, BuiltIn, Policy, unless_peer_access_is_off
from commkit.backends.nvshmem_memory import TEAM_WORLD, HeapWindow, Library, running_as
from commkit.backends.self_test import check_known_answer, known_call
from commkit.backends.windowed import WindowedBackend, why_no_peer_memory
from commkit.core import cuda
from commkit.core.call import PACKET_BYTES, Binder, Call, Runner
from commkit.core.op import traffic_of
from commkit.core.tensors import as_bytes
from commkit.group.group import Group
from commkit.group.membership import current_world
from commkit.group.resource import Resource
from commkit.group.topology import under_mps
from commkit.kernels.launcher import why_no_kernels
from commkit.kernels.plans import why_no_float_sum
from commkit.memory.workspace import Workspace, workspace_bytes

_STAGING_BYTES = 4 << 20  # each way
_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "half", torch.float32: "float"}
_NATIVE_BASE_US, _NATIVE_EFFICIENCY = 60.0, 0.2  # estimates, chosen to lie above NCCL everywhere


class _Staging(Resource):
    """NVSHMEM's collectives take symmetric memory only, so messages pass through in chunks."""

    def __init__(self, library: Library, group: Group) -> None:
        self._library, self._group = library, group
        address = library.allocate(2 * _STAGING_BYTES)
        self._buffers = cuda.as_tensor(address, 2 * _STAGING_BYTES, group.device).chunk(2)

    def device_bytes(self) -> int:
        return 2 * _STAGING_BYTES

    def run(self, function: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Each side is one flat tensor, or one a rank. Shorter ones are padded to the longest."""
        longest = max(map(len, (*inputs, *outputs)))
        bindings, dtype = self._library.bindings, inputs[0].dtype
        source, target = (buffer.view(dtype) for buffer in self._buffers)
        pack = PACKET_BYTES // dtype.itemsize
        step = len(source) // max(len(inputs), len(outputs)) // pack * pack
        stream = torch.cuda.current_stream(self._group.device).cuda_stream
        for start in range(0, longest, step):
            count = min(step, longest - start)
            for row, part in enumerate(x[start : start + count] for x in inputs):
                source[row * count :][: len(part)].copy_(part)
            bindings.barrier_on_stream(TEAM_WORLD, stream)  # peers have read their last result
            getattr(bindings, f"{function}_on_stream")(
                TEAM_WORLD, target.data_ptr(), source.data_ptr(), count, stream
            )
            for row, part in enumerate(out[start : start + count] for out in outputs):
                part.copy_(target[row * count :][: len(part)])


def _all_reduce(staging: _Staging, call: Call, x: Tensor, out: Tensor) -> None:
    staging.run(f"{_TYPES[call.dtype]}_sum_reduce", [x.view(-1)], [out.view(-1)])


def _reduce_scatter(staging: _Staging, call: Call, x: Tensor, out: Tensor) -> None:
    shards = x.view(-1).split(call.sizes())
    staging.run(f"{_TYPES[call.dtype]}_sum_reducescatter", shards, [out.view(-1)])


def _all_gather(staging: _Staging, call: Call, x: Tensor, out: Tensor) -> None:
    shards = as_bytes(out).split([size * x.itemsize for size in call.sizes()])
    staging.run("uint8_fcollect", [as_bytes(x)], shards)


def _all_to_all(staging: _Staging, call: Call, x: Tensor, out: Tensor) -> None:
    staging.run("uint8_alltoall", as_bytes(x).chunk(call.ranks), as_bytes(out).chunk(call.ranks))


class NvshmemBackend(WindowedBackend):
    name = "nvshmem"
    algorithms = ("one_shot", "two_shot", "native")
    natives = {
        "all_reduce": _all_reduce,
        "token_reduce_scatter": _reduce_scatter,
        "token_all_gather": _all_gather,
        "all_to_all_single": _all_to_all,
    }

    def policy(self, group: Group) -> Policy:
        """It can end the process when it fails, so it is never a fallback."""
        if group.has_lost_a_provider:
            return Policy(Admission.WHEN_NAMED, "another provider has failed")
        return unless_peer_access_is_off(group, Admission.ONCE_MEASURED)

    def why_unavailable(self, group: Group) -> str | None:
        if not group.topology.on_gpu:
            return cuda.NEEDS_CUDA
        if not importlib.util.find_spec("nvshmem"):
            return "nvshmem4py is missing; install commkit[nvshmem]"
        if group.topology.ranks_per_gpu > 1 and not under_mps():
            return "ranks share a GPU without MPS, where an NVSHMEM collective ends the process"
        world = current_world()
        whole = world is not None and group.name == f"group {tuple(range(world.size()))}"
        if group.is_pair or (not whole and running_as() != (group.rank, group.size)):
            return (
                "NVSHMEM's state is global to the process, so commkit starts it for the world only"
            )
        return None

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        if algorithm != "native":
            return _why_native_only(group) or super().why_unsupported(call, algorithm, group)
        if call.has_splits:
            return "NVSHMEM's all-to-all is even"
        return BuiltIn.why_unsupported(self, call, algorithm, group) or why_no_float_sum(call)

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return algorithm != "native" or not call.adds

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        if algorithm != "native":
            return super().estimate_us(call, algorithm, group)
        link, sent = cost.link_of(group.topology), traffic_of(call).sent
        return _NATIVE_BASE_US + cost.transfer_us(link, 2 * group.size, sent, _NATIVE_EFFICIENCY)

    def could_win(self, group: Group) -> bool:
        return False  # it can end the process

    def workspace(self, group: Group) -> Workspace:
        def make() -> Workspace:
            return Workspace(group, HeapWindow(_library(group), group, workspace_bytes(group)))

        return group.resource(HeapWindow, make)

    def set_up(self, group: Group) -> None:
        _staging(group)
        check_known_answer(group, lambda: [self.bind(known_call(group.size), "native", group)])
        if not _why_native_only(group):
            super().set_up(group)

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        if algorithm != "native":
            return super().bind(call, algorithm, group)
        return partial(self.natives[call.op], _staging(group), call)

    def binder(self, call: Call, algorithm: str, group: Group) -> Binder | None:
        return None if algorithm == "native" else super().binder(call, algorithm, group)


def _staging(group: Group) -> _Staging:
    library = _library(group)  # first, so that it closes last
    return group.resource(_Staging, lambda: _Staging(library, group))


def _library(group: Group) -> Library:
    return group.resource(Library, lambda: Library(group))


def _why_native_only(group: Group) -> str | None:
    return why_no_peer_memory(group) or why_no_kernels(group)
