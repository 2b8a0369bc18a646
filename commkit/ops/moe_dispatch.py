"""moe_dispatch. Its `args` are (x, ids, weights, scale, quant, num_experts, (max_tokens,), out).

Its operands are the inputs and the results, each in the order of _PARTS, the two routes, and quant.
"""

from collections.abc import Hashable, Sequence
from ctypes import Structure
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from commkit import reference
from commkit.call import (
    NO_QUANTISER,
    NO_SOURCE,
    PACKET_BYTES,
    Call,
    Fusion,
    Header,
    Layout,
    Place,
    Runner,
    ceil_div,
    round_up,
)
from commkit.cases import Case, Problem, require_same_bits
from commkit.checks import REAL_DTYPES, check_tensor, check_width, whole_number
from commkit.dense import address, allocate_on, dense, overlap
from commkit.dispatch import BackendLike, GroupLike, run
from commkit.dispatch.eager import MAX_SIZES, Bind
from commkit.errors import UnsupportedError
from commkit.experts import Dispatched, routes_of
from commkit.fusions.epilogues import QUANTISE
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.fusions.quantisers import FP8PerGroup, FP8PerToken
from commkit.group.group import Group
from commkit.guards import kind_of
from commkit.kernels import plans, tilings
from commkit.kernels.kernel import WARP, Kernel, Tiling
from commkit.memory.heap import Heap, heap_holding
from commkit.ops import direct, moe_base
from commkit.ops.base import Composition, Described, Function, Question, Traffic
from commkit.ops.fused_steps import local_step
from commkit.ops.several import gather_of_rows, gather_rows
from commkit.outputs import Given, Outputs, check_given, filled, rows_allocator
from commkit.packing import packed_width, row_bytes
from commkit.records import signature

Quant = FP8PerGroup | FP8PerToken | None
Parts = Sequence[Tensor | None]
_PARTS = "expert_ids", "weights", "scale", "tensor"  # as csrc/protocol/tokens.cuh sends them
_MAX_EXPERTS = (1 << 31) - 1
_DIRECT = Tiling(128, 2, blocks_per_sm=7, streamed=True)
_CROWDED = dict.fromkeys(range(5, 9), Tiling(128, 2, blocks_per_sm=5, streamed=True))  # by ranks


def moe_dispatch(
    tensor: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None = None,
    group: GroupLike = None,
    *,
    num_experts: int,
    max_tokens: int,
    scale: Tensor | None = None,
    quant: Quant = None,
    backend: BackendLike = None,
    out: Dispatched | None = None,
) -> Dispatched:
    """Delivers each of this rank's [T, H] tokens once to each rank that holds any of its experts.

    `expert_ids` and `weights` are [T, K]. `max_tokens` is the same on all ranks, and at least each
    one's T. `scale` travels with the tokens; `quant` makes them FP8, with scales, on the way.
    """
    sizes = whole_number("num_experts", num_experts), (whole_number("max_tokens", max_tokens),)
    results = run(
        _DISPATCH, group, backend, (tensor, expert_ids, weights, scale, quant, *sizes, out)
    )
    if out is not None:
        out._received, out._sent, out._group = results["_received"], results["_sent"], group
    return Dispatched(**results, _group=group)


def _given(out: object) -> Given:
    if out is not None and not isinstance(out, Dispatched):
        raise TypeError(f"out must be a Dispatched, not {type(out).__name__}")
    return {} if out is None else {name: getattr(out, name) for name in _PARTS}


def _names(weights: object, scale: object, quant: object) -> list[str]:
    """Of the results, in order."""
    present = True, weights is not None, scale is not None or quant is not None, True
    return [*[name for name, there in zip(_PARTS, present) if there], "_received", "_sent"]  # noqa: B905


def _check_quant(x: Tensor, scale: object, quant: object) -> None:
    if not isinstance(quant, (FP8PerGroup, FP8PerToken)):
        raise TypeError(f"quant must be FP8PerGroup or FP8PerToken, not {quant!r}")
    if scale is not None:
        raise ValueError("scale has no meaning with quant, which makes the scales")
    check_tensor("tensor", x, dtypes=REAL_DTYPES)


def _row_packets(call: Call) -> int:
    return ceil_div(call.columns * (1 if call.fusion else call.dtype.itemsize), PACKET_BYTES)


def _first_of_row(call: Call) -> int:
    """A row starts at a warp, whose stores then cover whole cache lines."""
    return round_up(call.widths[0] // call.pack, WARP)


def _pieces(call: Call, tiling: Tiling) -> int:
    return ceil_div(_first_of_row(call) + _row_packets(call), tiling.row_packets)


class MoeDispatch(moe_base.MoeOp):
    """The call's one width is what travels beside a row, and its detail the number of experts."""

    adds = False

    def heap(self, *args: object) -> Heap | None:
        """The one that holds every result, as the kernel writes it."""
        if args[7] is None or getattr(args[4], "column_major", False):
            return None
        given = [getattr(args[7], name) for name in _names(*args[2:5])[:-2]]
        return None if any(x is None or x.requires_grad for x in given) else heap_holding(*given)

    def key(self, *args: Any) -> Hashable:
        """A route takes any number of tokens, and without `out` any `max_tokens`."""
        inputs, (quant, experts, (most,), out) = args[:4], args[4:]
        kind = kind_of([x for x in inputs if x is not None])
        fits = kind and inputs[0].shape[0] <= most
        kind = (kind, *map(type, inputs)) if fits else (signature(inputs), most)
        given = out is None or (most, signature([*_given(out).values()]), self.heap(*args))
        return kind, quant is None or signature(quant), experts, given

    def in_group(self, call: Call, group: Group, *args: object) -> Call:
        return direct.if_ours(call, group, self.heap(*args))

    def describe(self, place: Place, x: Tensor, ids: Tensor, *rest: Any) -> Described:
        weights, scale, quant, experts, (most,), out = rest
        (tokens, hidden), device = check_tensor("tensor", x, shape="TH").shape, x.device
        check_width("tensor", hidden)
        whole = torch.int32, torch.int64
        top_k = check_tensor(
            "expert_ids", ids, shape=(tokens, "K"), dtypes=whole, device=device
        ).shape[1]
        if not 0 < top_k <= WARP:
            raise ValueError(f"expert_ids must have 1 to {WARP} columns, not {top_k}")
        if not 0 < experts <= _MAX_EXPERTS:
            raise ValueError(f"num_experts must lie in [1, 2**31), not {experts}")
        if most < tokens:
            raise ValueError(f"max_tokens is {most}, but tensor has {tokens} rows")

        rows, fusion = place.size * most, None
        layouts = {"expert_ids": Layout((rows, top_k), torch.int32)}
        if weights is not None:
            check_tensor(
                "weights", weights, shape=ids.shape, dtypes=(torch.float32,), device=device
            )
            layouts["weights"] = Layout((rows, top_k), torch.float32)
        row = Layout((rows, hidden), x.dtype)
        if quant is not None:
            _check_quant(x, scale, quant)
            fusion = Fusion(NO_SOURCE, QUANTISE, _by_rows(quant).header(hidden, x.dtype))
            row, layouts["scale"] = quant.layouts((rows,), hidden)
        elif scale is not None:
            check_tensor("scale", scale, shape=(tokens, "S"), device=device)
            layouts["scale"] = Layout((rows, scale.shape[1]), scale.dtype)
        beside = packed_width([each.shape[1] * each.dtype.itemsize for each in layouts.values()])
        layouts["tensor"] = row
        check_given(_given(out), layouts, device)
        layouts["_received"] = Layout((most, place.size), torch.uint8)
        layouts["_sent"] = Layout((tokens, place.size), torch.uint8)
        details = {"widths": (beside // x.itemsize,), "fusion": fusion, "detail": experts}
        return Described(
            Call(self.name, x.dtype, place.size, most, hidden, **details), device, layouts
        )

    def route(self, described: Described, bind: Bind, place: Place, *args: Any) -> Function:
        (like, device, layouts), ranks = described, place.size
        by_rows = {n: Layout(each.shape, each.dtype) for n, each in layouts.items() if n in _PARTS}
        outputs, new = Outputs(by_rows, device), rows_allocator(by_rows, device)
        allocate = allocate_on(device)
        by_columns = "scale" in layouts and layouts["scale"].column_major

        @lru_cache(MAX_SIZES)
        def sized(most: int) -> Runner:
            return bind(like.resized(most), ((most, like.columns),))

        def dispatch(x: Tensor, ids: Tensor, *rest: Any) -> dict[str, Tensor]:
            weights, scale, quant, _, (most,), out = rest
            run, given = sized(most), {n: y for n, y in _given(out).items() if y is not None}
            inputs = [each if each is None else dense(each) for each in (ids, weights, scale, x)]
            if given:
                for index, each in enumerate(inputs):
                    if each is not None and any(overlap(each, y) for y in given.values()):
                        inputs[index] = each.clone()
                targets = outputs.targets(given, ())
            else:
                targets = dict(zip(by_rows, new(ranks * most), strict=True))
            received = targets["_received"] = allocate((most, ranks), (ranks, 1), torch.uint8)
            sent = targets["_sent"] = allocate((x.shape[0], ranks), (ranks, 1), torch.uint8)
            run(inputs, [*map(targets.get, _PARTS)], received, sent, quant and _by_rows(quant))
            if by_columns and "scale" not in given:
                layout = layouts["scale"]._replace(shape=tuple(targets["scale"].shape))
                given["scale"] = allocate(layout.shape, layout.strides, layout.dtype)
            return filled(given, targets)

        sized(like.rows)
        return dispatch

    def trace(self, traced: Function, place: Place, *args: Any) -> dict[str, Tensor]:
        results = dict(zip(_names(*args[2:5]), traced(*args[:7], None)))  # noqa: B905
        check_given(given := _given(args[7]), results, args[0].device)
        return filled(given, results)

    def results(self, run: Function, *args: object) -> list[Tensor]:
        return list(run(*args).values())

    def summary(self, call: Call, x: Tensor, ids: Tensor, *_: object) -> str:
        return f"{[call.rows, call.columns]}, top {ids.shape[1]} of {call.detail}"

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.rows * _row_packets(call) * PACKET_BYTES * (call.ranks - 1))

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        moe_base.require_few_ranks(target)
        ranks, is_direct = target.ranks, protocol == direct.DIRECT
        packets, quantiser = _first_of_row(largest) + _row_packets(largest), NO_QUANTISER
        if largest.fusion:  # a block quantises a whole row, and then sends it as one tile
            if (quantiser := largest.fusion.quantiser).refusal:
                raise UnsupportedError(quantiser.refusal)
            packets = max(packets, ceil_div(largest.columns, largest.pack))
            row = target.hardware, largest.rows, packets, tilings.packet_choices()
            tiling = plans.require_tiling(tilings.row_tiling(*row, may_cluster=False), largest)
        elif is_direct:
            tiling = moe_base.evened(_DIRECT, packets)
        else:
            tiling = moe_base.token_tiling(target, largest.rows, packets, _CROWDED.get(ranks))
        constants = {
            "kParts": len(_PARTS),
            "kQuantises": bool(largest.fusion),
            "kPieces": _pieces(largest, tiling),
            "kMixedPackets": ceil_div(_first_of_row(largest), tiling.threads),
        }
        own = Header("kernels/moe_dispatch" + "_direct" * is_direct, tuple(constants.items()))
        boxes = ranks if is_direct else plans.with_escape_masks(ranks * tiling.packets)
        dtype = largest.dtype if largest.fusion else torch.uint8
        return Kernel((quantiser, own), dtype, ranks, 1, tiling, boxes)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return call.columns, [call.numel * _pieces(call, kernel.tiling)]

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        rank, is_direct = group.rank, kernel.is_direct

        def set_tokens(
            args: Structure,
            inputs: Parts,
            targets: Parts,
            received: Tensor,
            sent: Tensor,
            quant: Quant,
        ) -> None:
            (ids, *_, x), parts, first = inputs, args.part[:], 0
            assert ids is not None
            for part, source, target in zip(parts, inputs, targets, strict=True):
                part.source, part.target[0], part.first = address(source), address(target), first
                part.bytes = width = 0 if target is None else row_bytes(target)
                first += ceil_div(width, PACKET_BYTES)
            parts[-1].first = _first_of_row(call)
            args.experts, args.top_k, args.id_words = call.detail, ids.shape[1], ids.itemsize // 4
            moe_base.set_routes(args, received, sent)
            if quant:
                for part in parts[2:]:
                    part.source = part.target[0] + rank * call.rows * part.bytes
                args.input, args.scale, args.quant = address(x), parts[2].source, parts[3].source
                quant.set_arguments(args, call.rows, call.columns)
            if is_direct:
                used = [
                    (p, each) for p, each in zip(parts, targets, strict=True) if each is not None
                ]
                args.identity, addresses = direct.locate(group, call, *[each for _, each in used])
                for (part, _), on_every_rank in zip(used, addresses, strict=True):
                    part.target[:] = on_every_rank[rank:] + on_every_rank[:rank]

        return set_tokens

    def compositions(self, call: Call) -> list[Composition]:
        """Every rank gathers all tokens, and hides those that are not for it."""
        most, ranks, experts = call.rows, call.ranks, call.detail
        widths = call.widths[0] * call.dtype.itemsize, _row_packets(call) * PACKET_BYTES

        def build(group: Group, gather: Runner) -> Runner:
            quantise = call.fusion and local_step(
                call._replace(widths=()), group, most, call.fusion
            )

            def dispatch(inputs: Parts, targets: list[Any], *rest: Any) -> None:
                (received, sent, quant), (ids, weights, scale, x) = rest, inputs
                assert ids is not None and x is not None
                if quantise:
                    scale, rows = (each.new_empty((most, each.shape[1])) for each in targets[2:])
                    padded = torch.nn.functional.pad(x, (0, 0, 0, most - len(x)))
                    quantise(
                        padded, FusionParams(quant=quant), FusedOutput(quant=rows, scale=scale)
                    )
                    x = rows
                sent.copy_(routes_of(ids, experts, ranks))
                narrow = ids.int().masked_fill((sent != 1).all(1, keepdim=True), -1)
                own = [each for each in (narrow, weights, scale, x) if each is not None]
                gather_rows(gather, most, own, [each for each in targets if each is not None])
                comes = routes_of(targets[0], experts, ranks)[:, group.rank]
                targets[0].masked_fill_(comes[:, None] == 0, -1)
                received.copy_(comes.view(ranks, most).T)

            return dispatch

        return [Composition([gather_of_rows(widths, (most,) * ranks)], build, 40)]

    def explained(self, place: Place, question: Question) -> Call:
        """For `max_tokens` rows, with eight experts and their weights."""
        if len(question.shape) != 2:
            raise ValueError(f"shape must be (max_tokens, H), not {question.shape}")
        case = self.workload(*question.shape[:1], question.shape[1], question.dtype, place.size)
        return Problem(case, place.size, "meta").call

    def cases(self, ranks: int) -> list[Case]:
        even, odd, lopsided = self.routings(ranks)
        return [
            *(even, odd, lopsided),
            replace(odd, dtype=torch.float8_e4m3fn, options=odd.options | {"scales": 3}),
            replace(odd, quant=FP8PerToken()),
            replace(even, quant=FP8PerGroup(power_of_two=True)),
        ]

    def draw(self, problem: Problem) -> None:
        case, scales = problem.case, int(problem.case.options.get("scales", 0))
        new = problem.normal if case.quant else problem.bits
        problem.inputs = [new((count, case.shape[1])) for count in problem.counts]
        for ids in moe_base.draw_ids(problem):
            weights = None if scales else problem.bits(ids.shape, torch.float32)
            scale = problem.bits((len(ids), scales), torch.uint8) if scales else None
            problem.params.append((ids, weights, scale))

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        case = problem.case
        return (
            problem.inputs[rank],
            *problem.params[rank],
            case.quant,
            case.experts,
            case.shape[:1],
            None,
        )

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        case, (ids, weights, scale) = problem.case, problem.params[rank]
        details = {"num_experts": case.experts, "max_tokens": case.shape[0], "quant": case.quant}
        return method(problem.inputs[rank], ids, weights, group, scale=scale, **details)

    def expected(self, problem: Problem, rank: int) -> Dispatched:
        case = problem.case
        ids, weights, scales = (
            each if each[0] is not None else None for each in zip(*problem.params, strict=True)
        )
        assert ids
        details = {"num_experts": case.experts, "max_tokens": case.shape[0]}
        return reference.moe_dispatch(
            problem.inputs, ids, weights, scales=scales, quant=case.quant, **details
        )[rank]

    def check(self, case: Case, result: Dispatched, expected: Dispatched) -> None:
        delivered = (expected.expert_ids >= 0).any(1)
        for name in (*_PARTS, "_received", "_sent"):
            got, wanted = getattr(result, name), getattr(expected, name)
            if (got is None) != (wanted is None):
                raise AssertionError(
                    f"{name} of {case} is {'missing' if got is None else 'not None'}"
                )
            if got is not None:
                rows = delivered if name in _PARTS[1:] else slice(None)
                require_same_bits(f"{name} of {case}", got[rows], wanted[rows])


def _by_rows(quant: FP8PerGroup | FP8PerToken) -> FP8PerGroup | FP8PerToken:
    """Scales travel with their rows, and take another layout afterwards."""
    if isinstance(quant, FP8PerGroup) and quant.column_major:
        return replace(quant, column_major=False)
    return quant


_DISPATCH = MoeDispatch(moe_dispatch)
