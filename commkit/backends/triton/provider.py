"""Reduce-scatter and all-gather kernels written in Triton, and all-reduce as the two in turn."""

import ctypes
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from commkit.backends import cost
from commkit.backends.built_in import Admission, BuiltIn, Policy, unless_peer_access_is_off
from commkit.backends.self_test import check_known_answer, known_call
from commkit.backends.windowed import why_no_peer_memory
from commkit.core import cuda, torch_private
from commkit.core.call import PACKET_BYTES, Call, Runner
from commkit.core.catalog import CATALOG
from commkit.core.op import traffic_of
from commkit.core.shapes import round_up, split_evenly
from commkit.core.signature import origin_of
from commkit.group.group import Group, refuse_during_capture
from commkit.group.resource import Resource
from commkit.kernels.compiler import MIN_CAPABILITY
from commkit.kernels.launcher import launcher_of
from commkit.kernels.plans import why_no_float_sum
from commkit.memory.layout import HEADER_BYTES
from commkit.memory.workspace import DISTANCES, shared_workspace

# Against the CUDA kernels, as measured on a shared GPU: every poll is a block-wide vote.
_EXTRA_US, _EFFICIENCY = 1.0, 0.75
_ON_PCIE = 0.25  # a guess: it sends to all peers at once


class _Views(Resource):
    """The workspace as Triton takes it: our window, and how far each peer's is from it."""

    def __init__(self, group: Group) -> None:
        self.workspace = shared_workspace(group)
        window = self.workspace.window
        self.own = window.addresses[group.rank]
        self.window = cuda.as_tensor(self.own, window.nbytes, group.device).view(torch.int32)
        self.distances = self.window[DISTANCES // 4 : HEADER_BYTES // 4].view(torch.int64)
        self.compiled: set[object] = set()

    def distance(self, address: int) -> int:
        return (address - self.own) // PACKET_BYTES


def _half(call: Call, group: Group) -> Runner:
    from commkit.backends.triton.kernel import plan, rsag_kernel, tile_widths

    views = group.resource(_Views, lambda: _Views(group))
    workspace, multicast = views.workspace, views.workspace.window.multicast
    pdl = group.config.pdl and group.topology.capability >= 90
    launch = plan(call, launcher_of(group).target.hardware, workspace.layout, bool(multicast), pdl)
    origin = origin_of(call)
    call_hash = origin.kernel_hash(salt=0)
    workspace.reporter.bound[call_hash] = origin
    arguments = launch.arguments | {
        "window": views.window,
        "distances": views.distances,
        "report": workspace.report_words,
        "multicast": views.distance(multicast),
        "rank": group.rank,
        "op": CATALOG[origin.op].id,
        "call": ctypes.c_int32(call_hash).value,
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
            stream = torch_private.current_stream(group.device.index)
            launch_id = ctypes.c_int32(workspace.next_launch_id(stream, call_hash, origin)).value
            rsag_kernel[(launch.blocks,)](*words, launch_id=launch_id, **arguments)

    return run


def _all_reduce(call: Call, group: Group) -> Runner:
    packets = call.numel // call.pack
    whole = call._replace(rows=packets, columns=call.pack, counts=split_evenly(packets, group.size))
    scatter = _half(whole.part("token_reduce_scatter", origin=origin_of(call)), group)
    gather = _half(whole.part("token_all_gather", origin=origin_of(call)), group)

    def run(x: Tensor, out: Tensor) -> None:
        shard = x.new_empty(whole.sizes()[group.rank])
        scatter(x, shard)
        gather(shard, out)

    return run


def _padded(run: Runner, width: int, wide: int, x: Tensor, out: Tensor) -> None:
    source, target = (t.new_zeros((t.numel() // width, wide)) for t in (x, out))
    source[:, :width] = x.view(-1, width)
    run(source, target)
    out.view(-1, width).copy_(target[:, :width])


class TritonRsagBackend(BuiltIn):
    name = "triton_rsag"
    algorithms = ("rsag",)
    checks_calls = True
    natives: ClassVar[dict[str, Callable[[Call, Group], Runner]]] = {
        "all_reduce": _all_reduce,
        **dict.fromkeys(("token_reduce_scatter", "token_all_gather", "all_gather"), _half),
    }

    def policy(self, group: Group) -> Policy:
        return unless_peer_access_is_off(group, Admission.AUTOMATIC)

    def why_unavailable(self, group: Group) -> str | None:
        if reason := why_no_peer_memory(group):
            return reason
        if group.topology.capability < MIN_CAPABILITY:
            return "it needs sm_80 or later"
        return None if importlib.util.find_spec("triton") else "pip install triton"

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        return super().why_unsupported(call, algorithm, group) or why_no_float_sum(call)

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        link = cost.link_of(group.topology)
        launches, sent, _ = traffic_of(call)
        share = _ON_PCIE if group.topology.link == "pcie" else _EFFICIENCY
        return launches * (_EXTRA_US + cost.transfer_us(link, 1, sent / launches, share))

    def could_win(self, group: Group) -> bool:
        return False  # it moves what ipc moves in more launches, and takes seconds to compile

    def set_up(self, group: Group) -> None:
        call, workspace = known_call(group.size), shared_workspace(group)
        check_known_answer(group, lambda: [self.bind(call, "rsag", group)], workspace)

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        if not call.is_ragged:
            return self.natives[call.op](call, group)
        # The kernel moves whole packets, so other rows go through padded copies.
        width = call.stripe or (call.columns if call.counts else call.numel)
        wide, counts = round_up(width, call.pack), tuple(size // width for size in call.sizes())
        padded = call._replace(
            rows=call.numel // width, columns=wide, counts=counts, stripe=call.stripe and wide
        )
        return partial(_padded, self.natives[call.op](padded, group), width, wide)
