"""token_all_gather of a tuple. Its `args` are (tensors, counts, out); its operands two lists."""

import operator
import struct
from collections.abc import Hashable, Sequence
from ctypes import Structure
from functools import lru_cache

import torch
from torch import Tensor

from commkit import reference
from commkit.call import (
    PACKET_BYTES,
    Call,
    Header,
    Layout,
    Place,
    Runner,
    Shape,
    ceil_div,
    round_up,
    split_evenly,
)
from commkit.cases import Case, Problem, require_same_bits
from commkit.checks import check_counts, check_tensor
from commkit.dense import dense
from commkit.dispatch.eager import MAX_SIZES, Bind
from commkit.errors import UnsupportedError
from commkit.group.group import Group
from commkit.guards import kind_of
from commkit.kernels import plans, tilings
from commkit.kernels.kernel import Kernel
from commkit.ops import plain
from commkit.ops.base import Composition, Described, Function, Question, Traffic
from commkit.ops.several import RowsOp, gather_of_rows, gather_rows
from commkit.outputs import Given, Outputs, check_given, filled, rows_allocator
from commkit.packing import row_bytes
from commkit.records import signature

Tensors = Sequence[Tensor]
_MAX_ENTRIES = 120  # a tensor takes 24 bytes of a kernel's 4 KiB of arguments, and a rank 32
_form = operator.attrgetter("shape", "dtype", "device")


def _given(out: object, count: int) -> Given:
    if out is None:
        return {}
    if not isinstance(out, (tuple, list)) or len(out) != count:
        raise ValueError(f"out must be a tuple of {count} tensors, like the input")
    return {f"{index}": x for index, x in enumerate(out)}


class TupleGather(RowsOp):
    """The call's rows are bytes, and its widths those of the tensors."""

    adds, takes_uneven_rows, provided = False, True, False

    def key(self, tensors: Tensors, counts: Shape, out: object) -> Hashable:
        kind = out is None and kind_of(tensors)
        return kind or (*map(_form, tensors), counts, signature(out))

    def describe(self, place: Place, tensors: Tensors, counts: Shape, out: object) -> Described:
        check_counts(counts, place.size)
        if not tensors:
            raise ValueError("tensor is an empty tuple")
        device, rows, results = None, sum(counts), {}
        for index, x in enumerate(tensors):
            device = check_tensor(name := f"tensor[{index}]", x, device=device).device
            plain.check_own_rows(name, tuple(x.shape), counts, place.rank)
            results[f"{index}"] = Layout((rows, *x.shape[1:]), x.dtype)
        check_given(_given(out, len(tensors)), results, device := tensors[0].device)
        widths = tuple(map(row_bytes, tensors))
        call = Call(self.name, torch.uint8, place.size, rows, sum(widths), counts, widths=widths)
        return Described(call, device, results)

    def route(  # type: ignore[override]
        self,
        described: Described,
        bind: Bind,
        place: Place,
        tensors: Tensors,
        counts: Shape,
        out: object,
    ) -> Function:
        if out is not None or not kind_of(tensors):
            return super().route(described, bind, place, tensors, counts, out)
        call, new = described.call, rows_allocator(described.results, described.device)

        @lru_cache(MAX_SIZES)
        def sized(shape: Shape, counts: Shape) -> Runner:
            check_counts(counts, place.size)
            plain.check_own_rows("tensor[0]", shape, counts, place.rank)
            return bind(call.resized(sum(counts), counts), (shape,))

        def returning(tensors: Tensors, counts: Shape, _: None) -> tuple[Tensor, ...]:
            run = sized(tensors[0].shape, counts)
            run(tensors, results := new(sum(counts)))
            return tuple(results)

        sized(tensors[0].shape, counts)
        return returning

    def wrap(self, described: Described, run: Runner, *_: object) -> Function:
        outputs = Outputs(described.results, described.device)

        def gather(tensors: Tensors, counts: Shape, out: object) -> tuple[Tensor, ...]:
            inputs, given = [*map(dense, tensors)], _given(out, len(tensors))
            targets = outputs.targets(given, inputs)
            run(inputs, list(targets.values()))
            return tuple(filled(given, targets).values())

        return gather

    def trace(
        self, traced: Function, place: Place, tensors: Tensors, counts: Shape, out: object
    ) -> tuple[Tensor, ...]:
        results = {f"{index}": x for index, x in enumerate(traced(tensors, counts, None))}
        check_given(given := _given(out, len(tensors)), results, tensors[0].device)
        return tuple(filled(given, results).values())

    def results(self, run: Function, *args: object) -> list[Tensor]:
        return list(run(*args))

    def summary(self, call: Call, tensors: Tensors, *_: object) -> str:
        return ", ".join(f"{[call.rows, *x.shape[1:]]} {x.dtype}" for x in tensors)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, max(call.sizes()) * (call.ranks - 1), fans_out=True)

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        ranks, count = target.ranks, len(largest.widths)
        if count + ranks > _MAX_ENTRIES:
            raise UnsupportedError(f"{count} tensors on {ranks} ranks are too many for one launch")
        if max(largest.rows, largest.columns) >> 32:
            raise UnsupportedError("its kernel counts rows, and the bytes of one, in 32 bits")
        packets = ceil_div(max(largest.sizes()), PACKET_BYTES)
        tiling = tilings.flat_tiling(target.hardware, packets, tilings.packet_choices(), ranks)
        parts = target.transport, Header("kernels/all_gather_tuple", (("kParts", count),))
        boxes = plans.with_escape_masks(ranks * tiling.packets)
        return Kernel(parts, torch.uint8, ranks, 1, tiling, boxes)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        longest, tile = max(call.counts), kernel.row_elements
        return tile, [sum([round_up(longest * width, tile) for width in call.widths])]

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        sizes = *call.widths, max(call.counts), *plans.ring_order(call.counts, 1, group.rank)
        fields = "Q" * (2 * len(call.widths) + len(sizes))

        def set_parts(args: Structure, inputs: Tensors, outputs: Tensors) -> None:
            struct.pack_into(fields, args, 0, *map(Tensor.data_ptr, (*inputs, *outputs)), *sizes)

        return set_parts

    def compositions(self, call: Call) -> list[Composition]:
        def build(group: Group, gather: Runner) -> Runner:
            return lambda *operands: gather_rows(gather, call.counts[group.rank], *operands)

        return [
            Composition([gather_of_rows(call.widths, call.counts)], build, 2 * len(call.widths))
        ]

    def explained(self, place: Place, question: Question) -> Call:
        x = torch.empty(question.shape, dtype=question.dtype, device="meta")
        counts = question.counts or (plain.rows_of("tensor", question.shape),) * place.size
        return self.describe(place, [x], counts, None).call

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        """Tokens with their experts' ids and weights."""
        return Case(self.name, (tokens, hidden), dtype, split_evenly(tokens, ranks), widths=(8, 8))

    def cases(self, ranks: int) -> list[Case]:
        uneven = ((40, 0, 1) * ranks)[:ranks]
        return [
            self.workload(ranks + 1, 1032, torch.bfloat16, ranks),
            Case(self.name, (sum(uneven), 301), torch.float8_e4m3fn, uneven, widths=(0, 3)),
        ]

    def draw(self, problem: Problem) -> None:
        case = problem.case
        problem.inputs = [problem.bits((n, case.shape[1])) for n in problem.counts]
        kinds = list(zip(case.widths, (torch.float32, torch.int32), strict=True))
        problem.params = [
            (x, *(problem.bits((len(x), width), dtype) for width, dtype in kinds))
            for x in problem.inputs
        ]

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        return problem.params[rank], problem.counts, None

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        return method(problem.params[rank], group, problem.counts)

    def expected(self, problem: Problem, rank: int) -> list[Tensor]:
        return [reference.token_all_gather(each) for each in zip(*problem.params, strict=True)]

    def check(self, case: Case, result: Tensors, expected: Tensors) -> None:
        for got, wanted in zip(result, expected, strict=True):
            require_same_bits(f"{case}", got, wanted)
