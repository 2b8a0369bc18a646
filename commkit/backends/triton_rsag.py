"""Reduce-scatter and all-gather kernels written in Triton, and all-reduce as the two in turn."""

import ctypes
import importlib.util
from dataclasses import replace

import torch
from torch import Tensor

from commkit.backends import cost
from commkit.backends.base import CommBackend
from commkit.backends.self_test import KNOWN_CALL, check_known_answer
from commkit.backends.windowed import why_no_peer_memory
from commkit.call import Call, Kind, PlainRunner, ceil_div, round_up, split_evenly
from commkit.group.group import Group, Resource, refuse_during_capture
from commkit.kernels.compiler import MIN_CAPABILITY
from commkit.kernels.kernel import PACKET_BYTES
from commkit.kernels.launcher import hardware_of
from commkit.kernels.plans import why_no_float_sum
from commkit.memory import cuda
from commkit.memory.workspace import shared_workspace

_EXTRA_US, _EFFICIENCY = 1.0, 0.75  # against the CUDA kernels: every poll is a block-wide vote


class _Views(Resource):
    """The workspace as Triton takes it: our window, and how far each peer's is from it."""

    def __init__(self, group: Group) -> None:
        self.workspace = shared_workspace(group)
        window = self.workspace.window
        self.own = window.addresses[group.rank]
        self.window = cuda.as_tensor(self.own, window.nbytes, group.device).view(torch.int32)
        addresses = window.addresses + [self.own] * (8 - group.size)
        self.distances = torch.tensor([self.distance(a) for a in addresses], device=group.device)
        self.compiled: set[object] = set()

    def distance(self, address: int) -> int:
        return (address - self.own) // PACKET_BYTES


class TritonRsagBackend(CommBackend):
    name = "triton_rsag"
    algorithms = ("rsag",)

    def why_unavailable(self, group: Group) -> str | None:
        if reason := why_no_peer_memory(group):
            return reason
        if group.topology.capability < MIN_CAPABILITY:
            return "it needs sm_80 or later"
        return None if importlib.util.find_spec("triton") else "pip install triton"

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        if call.fusion or call.kind in (Kind.QK_NORM, Kind.ALL_TO_ALL):
            return f"it has no kernel for {call.op}"
        return why_no_float_sum(call)

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return True

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        launches, link = cost.least_trips(call), cost.link_of(group.topology)
        sent = cost.least_bytes(call, group.size) / launches
        return launches * (_EXTRA_US + cost.transfer_us(link, 1, sent, _EFFICIENCY))

    def set_up(self, group: Group) -> None:
        workspace = shared_workspace(group)
        check_known_answer(group, lambda: [self.bind(KNOWN_CALL, "rsag", group)], workspace)

    def bind(self, call: Call, algorithm: str, group: Group) -> PlainRunner:
        pack, width = PACKET_BYTES // call.dtype.itemsize, call.run or call.columns
        if width % pack:
            wide = round_up(width, pack)
            padded = replace(call, columns=call.columns // width * wide, run=call.run and wide)
            return _with_padding(self.bind(padded, algorithm, group), width, wide)
        if call.kind != Kind.REDUCE:
            return _half(call, group)

        packets = ceil_div(call.numel, pack)
        whole = replace(call, rows=packets, columns=pack, counts=split_evenly(packets, group.size))
        scatter, gather = (
            _half(replace(whole, kind=k), group) for k in (Kind.SCATTER, Kind.GATHER)
        )

        def all_reduce(x: Tensor, out: Tensor) -> None:
            scatter(x, shard := x.new_empty(whole.sizes()[group.rank]))
            gather(shard, out)

        return all_reduce


def _with_padding(run: PlainRunner, width: int, wide: int) -> PlainRunner:
    """The kernel moves whole packets, so other rows go through padded copies."""

    def padded(x: Tensor, out: Tensor) -> None:
        source, target = (t.new_zeros((t.numel() // width, wide)) for t in (x, out))
        source[:, :width] = x.view(-1, width)
        run(source, target)
        out.view(-1, width).copy_(target[:, :width])

    return padded


def _half(call: Call, group: Group) -> PlainRunner:
    from commkit.kernels.triton_rsag import plan, rsag_kernel, tile_widths

    views = group.resource(_Views, lambda: _Views(group))
    workspace, multicast = views.workspace, views.workspace.window.multicast
    pdl = group.config.pdl and group.topology.capability >= 90
    launch = plan(call, hardware_of(group), workspace.layout, bool(multicast), pdl)
    arguments = launch.arguments | {
        "window": views.window,
        "distances": views.distances,
        "report": workspace.report_words,
        "multicast": views.distance(multicast),
        "rank": group.rank,
        "timeout_ticks": workspace.timeout_ticks,
        "launch_pdl": pdl,
    }
    for words in tile_widths(call):  # all, so that a new token count compiles nothing
        sized = arguments | {"WORDS": words}
        variant = tuple(value for name, value in sized.items() if name.isupper())
        if variant not in views.compiled:
            refuse_during_capture(group.device, "compile a Triton kernel")
            with torch.cuda.device(group.device):
                tensors = views.window, views.window
                rsag_kernel.warmup(*tensors, launch_id=0, grid=(1,), **sized)._init_handles()
            views.compiled.add(variant)

    def run(x: Tensor, out: Tensor) -> None:
        if workspace.report.fault:
            workspace.raise_fault()
        words = (t.view(-1).view(torch.int32) if t.numel() else views.window for t in (x, out))
        with torch.cuda.device(group.device):
            launch_id = ctypes.c_int32(workspace.next_launch_id()).value
            rsag_kernel[(launch.blocks,)](*words, launch_id=launch_id, **arguments)

    return run
