"""CPU tensors among the ranks of one host, through shared memory."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from commkit.backends import shm_experts
from commkit.backends.built_in import BuiltIn
from commkit.backends.self_test import check_known_answer, known_call
from commkit.backends.shm_memory import MAX_RANKS, Kind, SharedMemory, core_arithmetic, why_no_core
from commkit.core.call import FLOATS, NO_QUANTISER, NO_SOURCE, Call, Runner
from commkit.core.numerics import reduce_in_order
from commkit.core.op import traffic_of
from commkit.core.shapes import Shape, split_evenly
from commkit.core.tensors import address, as_bytes
from commkit.fusions.operands import named_operands
from commkit.group.group import Group

_BASE_US, _BYTES_PER_US = 8.0, 4e3  # measured with two ranks on a 2 GHz Xeon
_PIECE_BYTES = 512 << 10  # with its copy in fp32 it stays in the cache
_GATHER_WHOLE_BYTES = 32 << 10  # up to here, one trip beats the fewer bytes of two


def _plain(memory: SharedMemory, call: Call, kind: Kind, elements: list[int]) -> Runner:
    run = memory.bind(call, kind, [count * call.dtype.itemsize for count in elements])
    return lambda x, out: run(x.data_ptr(), out.data_ptr())


def _reduce_in_pieces(memory: SharedMemory, call: Call, rank: int, sizes: Sequence[int]) -> Runner:
    """A reduce-scatter that the core has no arithmetic for. It holds one piece at a time."""
    step = _PIECE_BYTES // (call.dtype.itemsize * call.ranks)

    def piece_sizes(first: int) -> Shape:
        return tuple([min(step, max(0, size - first)) for size in sizes])

    pieces = [(first, piece_sizes(first)) for first in range(0, max(sizes), step)]
    trades = {
        lengths: _plain(memory, call, Kind.ALL_TO_ALL, [*lengths, *[lengths[rank]] * call.ranks])
        for lengths in {lengths for _, lengths in pieces}
    }

    def run(x: Tensor, out: Tensor) -> None:
        shards, own = x.view(-1).split(list(sizes)), out.view(-1)
        for first, lengths in pieces:
            sent = torch.cat([as_bytes(shard[first : first + step]) for shard in shards])
            terms = x.new_empty((call.ranks, lengths[rank]))
            trades[lengths](sent, terms)
            own[first : first + step].copy_(reduce_in_order(terms.unbind(), call.reduce_op))

    return run


def _all_reduce(memory: SharedMemory, call: Call, rank: int) -> Runner:
    if core_arithmetic(call):
        return _plain(memory, call, Kind.ALL_REDUCE, [call.numel])
    if call.nbytes <= _GATHER_WHOLE_BYTES:
        gather_all = _plain(memory, call, Kind.ALL_GATHER, [call.numel] * call.ranks)

        def in_one_trip(x: Tensor, out: Tensor) -> None:
            terms = x.new_empty((call.ranks, call.numel))
            gather_all(x, terms)
            out.view(-1).copy_(reduce_in_order(terms.unbind(), call.reduce_op))

        return in_one_trip
    sizes = list(split_evenly(call.numel, call.ranks))
    scatter = _reduce_in_pieces(memory, call, rank, sizes)
    gather = _plain(memory, call, Kind.ALL_GATHER, sizes)

    def in_two_halves(x: Tensor, out: Tensor) -> None:
        own = out.view(-1).split(sizes)[rank]
        scatter(x, own)
        gather(own, out)

    return in_two_halves


def _reduce_scatter(memory: SharedMemory, call: Call, rank: int) -> Runner:
    sizes = call.sizes()
    if core_arithmetic(call):
        return _plain(memory, call, Kind.REDUCE_SCATTER, sizes)
    return _reduce_in_pieces(memory, call, rank, sizes)


def _all_gather(memory: SharedMemory, call: Call, rank: int) -> Runner:
    return _plain(memory, call, Kind.ALL_GATHER, call.sizes())


def _broadcast(memory: SharedMemory, call: Call, rank: int) -> Runner:
    sizes = [call.numel if each == call.shared.root else 0 for each in range(call.ranks)]
    return _plain(memory, call, Kind.ALL_GATHER, sizes)


def _all_to_all(memory: SharedMemory, call: Call, rank: int) -> Runner:
    sent, received = call.trades()
    return _plain(memory, call, Kind.ALL_TO_ALL, sent + received)


def _norm(memory: SharedMemory, call: Call, rank: int) -> Runner:
    run = memory.bind(call, Kind.ALL_REDUCE_NORM, [call.nbytes, call.columns])

    def fused(*operands: Tensor | None) -> None:
        inputs, out = named_operands(operands)
        x, add_in = inputs.tensor, inputs.add_in
        if x is not None and add_in is not None:
            add_in = add_in.expand_as(x).contiguous()
        tensors = (
            x,
            out.reduced,
            inputs.residual,
            add_in,
            inputs.norm_weight,
            out.residual,
            out.norm,
        )
        run(*map(address, tensors), float(call.shared.eps), float(call.shared.weight_bias))

    return fused


class ShmBackend(BuiltIn):
    name = "shm"
    checks_calls = True
    natives: ClassVar[dict[str, Callable[[SharedMemory, Call, int], Runner]]] = {
        "all_reduce": _all_reduce,
        "token_reduce_scatter": _reduce_scatter,
        "token_all_gather": _all_gather,
        "broadcast": _broadcast,
        "all_to_all_single": _all_to_all,
        "fused_all_reduce": _norm,
        "moe_dispatch": shm_experts.dispatch,
        "moe_combine": shm_experts.combine,
    }

    def why_unavailable(self, group: Group) -> str | None:
        topology = group.topology
        if topology.on_gpu:
            return "it serves CPU tensors"
        if len(topology.hosts) > 1:
            return f"it works within one host, and the group spans {len(topology.hosts)}"
        if not 2 <= group.size <= MAX_RANKS:
            return f"it takes 2 to {MAX_RANKS} ranks, not {group.size}"
        return why_no_core()

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        if call.op == "moe_dispatch":
            return shm_experts.why_no_dispatch(call)
        if call.op == "moe_combine":
            return shm_experts.why_no_combine(call)
        if fusion := call.fusion:
            parts = fusion.source, fusion.epilogue, fusion.quantiser, fusion.sharded
            is_usual = call.dtype in FLOATS and not call.wide_weights
            if parts != (NO_SOURCE, "rms_norm", NO_QUANTISER, False) or not is_usual:
                return "of the fusions it has only residual + RMSNorm, all in one dtype"
        return super().why_unsupported(call, algorithm, group)

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        return _BASE_US + traffic_of(call).sent / _BYTES_PER_US

    def set_up(self, group: Group) -> None:
        runner = self.bind(known_call(group.size), "default", group)
        check_known_answer(group, lambda: [runner])

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        memory = group.resource(SharedMemory, lambda: SharedMemory(group))
        return self.natives[call.op](memory, call, group.rank)
