"""What the ops share that take one tensor and return one. Their `args` are (x, detail, out)."""

import inspect
from abc import abstractmethod
from collections.abc import Hashable
from ctypes import Structure
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from commkit.call import (
    PACKET_BYTES,
    Call,
    Header,
    Layout,
    Place,
    Runner,
    Shape,
    ceil_div,
    strides_of,
)
from commkit.cases import Case, Problem
from commkit.checks import check_tensor, require_shape
from commkit.dense import allocate_on, dense, is_dense, overlap, require_writable
from commkit.dispatch.eager import MAX_SIZES, Bind
from commkit.group.group import Group
from commkit.kernels import plans, tilings
from commkit.kernels.kernel import Kernel, Tiling
from commkit.memory.heap import Heap
from commkit.ops import direct
from commkit.ops.base import Composition, Described, Function, Op, Question

MOVED_DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn),
    *(torch.uint8, torch.bool, torch.int16, torch.int64),
)
CONFORMANCE_SIZES = (512, 4096, 32768)
_Sized = tuple[Runner, Shape, Shape, int | None]  # the result's shape and strides, and in_place_at


def set_plain(args: Structure, x: Tensor, out: Tensor) -> None:
    args.input, args.output = x.data_ptr(), out.data_ptr()


class PlainOp(Op):
    output_first: ClassVar[bool] = False  # the function is (output, input, ...) -> None

    @property
    def _out_name(self) -> str:
        return "output" if self.output_first else "out"

    @abstractmethod
    def call(
        self, place: Place, shape: Shape, dtype: torch.dtype, detail: Any
    ) -> tuple[Call, Shape]:
        """The call and the shape of its result, after every check of sizes and detail."""

    def detail(self, place: Place, question: Question) -> object:
        """The op's own arguments, as `explain` or an example gives them."""
        return None

    def details(self, call: Call) -> tuple[object, ...]:
        """The same, as they follow `group` in the public function."""
        return ()

    def out_shape(self, result: Shape, shape: Shape, given: Shape) -> Shape:
        """What `out` must have, for an input of `shape`."""
        return result

    def in_place_at(self, call: Call, rank: int) -> int | None:
        """The byte of the output at which runners allow the input to start, if any."""
        return None

    def heap(self, x: Tensor, out: Tensor | None) -> Heap | None:
        """The one that holds all that the op's direct kernel reaches on other ranks."""
        return None

    def key(self, x: Tensor, detail: Hashable, out: Tensor | None) -> Hashable:
        given = out is None or (out.dtype, out.device, out.layout, out.is_nested)
        return x.dtype, x.device, x.is_nested, given, self.heap(x, out)

    def in_group(self, call: Call, group: Group, x: Tensor, _: object, out: Tensor | None) -> Call:  # type: ignore[override]
        return direct.if_ours(call, group, self.heap(x, out))

    def describe(self, place: Place, x: Tensor, detail: object, out: Tensor | None) -> Described:
        check_tensor("input" if self.output_first else "tensor", x)
        call, shape = self.call(place, tuple(x.shape), x.dtype, detail)
        if out is not None:
            self._check_out(shape, x, out)
        return Described(call, x.device, {"out": Layout(shape, x.dtype)})

    def _check_out(self, result: Shape, x: Tensor, out: Tensor) -> Tensor:
        check_tensor(self._out_name, out, dtypes=(x.dtype,), device=x.device)
        require_shape(self._out_name, out.shape, self.out_shape(result, x.shape, out.shape))
        return out

    def route(  # type: ignore[override]
        self,
        described: Described,
        bind: Bind,
        place: Place,
        x: Tensor,
        detail: object,
        out: Tensor | None,
    ) -> Function:
        dtype, allocate, is_direct = x.dtype, allocate_on(x.device), described.call.direct

        @lru_cache(MAX_SIZES)
        def sized(shape: Shape, detail: object, given: Shape | None) -> _Sized:
            call, result = self.call(place, tuple(shape), dtype, detail)
            if given is not None:
                require_shape(self._out_name, given, self.out_shape(result, shape, given))
            run = bind(call._replace(direct=True) if is_direct else call, (shape, given))
            in_place_at = None if given is None else self.in_place_at(call, place.rank)
            return run, result, strides_of(result), in_place_at

        def returning(x: Tensor, detail: object, _: None) -> Tensor:
            run, shape, strides, _at = sized(x.shape, detail, None)
            run(dense(x), out := allocate(shape, strides, dtype))
            return out

        def into(x: Tensor, detail: object, out: Tensor) -> Tensor:
            run, shape, strides, in_place_at = sized(x.shape, detail, out.shape)
            require_writable("the output", out)
            x, target = dense(x), out.detach() if out.requires_grad else out
            fits = is_dense(target)
            if fits and overlap(x, target) and x.data_ptr() - target.data_ptr() != in_place_at:
                # Peers may read the input of a sum, and write the output of a gather, directly.
                x, fits = (x, False) if self.adds else (x.clone(), True)
            run(x, staged := target if fits else allocate(shape, strides, dtype))
            if not fits:
                target.copy_(staged.view(target.shape))
            return out

        sized(x.shape, detail, None if out is None else out.shape)
        return returning if out is None else into

    def trace(
        self, traced: Function, place: Place, x: Tensor, detail: object, out: Tensor | None
    ) -> Tensor:
        (result,) = traced(x, detail, None)
        if out is None:
            return result
        return self._check_out(result.shape, x, out).copy_(result.view(out.shape))

    def summary(self, call: Call, x: Tensor, *_: object) -> str:
        shape = list(x.shape)
        return f"{[call.rows, *shape[1:]] if self.takes_uneven_rows else shape}"

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        return set_plain

    def invoke(
        self, method: Function, group: object, call: Call, x: Tensor, **out: Tensor
    ) -> Tensor:
        if self.output_first:
            method(out["out"], x, group)
            return out["out"]
        return method(x, group, *self.details(call), **out)

    def through(self, method: Function, call: Call, group: Group) -> Runner:
        takes_out = self.output_first or "out" in inspect.signature(method).parameters

        def run(x: Tensor, out: Tensor) -> None:
            if call.counts and overlap(x, out):  # a provider need not gather in place
                x = x.clone()
            result = self.invoke(method, group, call, x, **({"out": out} if takes_out else {}))
            if result is not out:
                out.copy_(result.view(out.shape))

        return run

    def explained(self, place: Place, question: Question) -> Call:
        if question.params is not None:
            raise ValueError(f"fusion_params has no meaning in {self.name}")
        return self.call(place, question.shape, question.dtype, self.detail(place, question))[0]

    def draw(self, problem: Problem) -> None:
        new = problem.addends if self.adds else problem.bits
        problem.inputs = [new(problem.case.shape) for _ in range(problem.ranks)]

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        case, x = problem.case, problem.inputs[rank]
        question = Question(tuple(x.shape), x.dtype, case.dim, counts=problem.counts)
        return x, self.detail(Place(rank, problem.ranks), question), None

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        x, shape = problem.inputs[rank], problem.results[rank]["out"].shape
        out = {"out": x.new_empty(shape)} if self.output_first else {}
        return self.invoke(method, group, problem.calls[rank], x, **out)


def uneven_cases(op: str, ranks: int) -> list[Case]:
    uneven = (100, *[1] * (ranks - 1)), (3, 0, 0, 1) * ranks, (0, 5) * ranks
    splits = (4,) * ranks, (0,) * ranks, *(each[:ranks] for each in uneven)
    return [Case(op, (sum(n), 1032), dtype, n) for n in splits for dtype in MOVED_DTYPES[:3]]


def equal_parts(name: str, size: int, dim: int, ranks: int) -> int:
    if size % ranks:
        raise ValueError(
            f"{name} has size {size} in dimension {dim}, which {ranks} ranks do not divide"
        )
    return size // ranks


def rows_of(name: str, shape: Shape) -> int:
    if not shape:
        raise ValueError(f"{name} must have a dimension 0 to split, and is a scalar")
    return shape[0]


def check_own_rows(name: str, shape: Shape, counts: Shape, rank: int) -> None:
    if rows_of(name, shape) != counts[rank]:
        raise ValueError(
            f"{name} has {shape[0]} rows, but scattered_num_tokens[{rank}] is {counts[rank]}"
        )


def shard_tiling(call: Call, target: plans.Target) -> Tiling:
    """For a kernel whose tile is one row of every rank's shard."""
    longest, choices = max(call.counts), tilings.packet_choices()
    if not call.operation.needs_rows:
        packets = ceil_div(longest * call.columns * call.dtype.itemsize, PACKET_BYTES)
        return tilings.flat_tiling(target.hardware, packets, choices, target.ranks)
    packets = ceil_div(call.columns, call.pack)
    tiling = tilings.row_tiling(target.hardware, longest, packets, choices, may_cluster=False)
    return plans.require_tiling(tiling, call)


def moving_kernel(
    parts: tuple[Header, ...], call: Call, target: plans.Target, shards: int
) -> Kernel:
    """One that receives a shard from each rank, and keeps every bit."""
    tiling, dtype = shard_tiling(call, target), call.dtype if call.fusion else torch.uint8
    boxes = plans.with_escape_masks(target.ranks * tiling.packets)
    return Kernel(parts, dtype, target.ranks, shards, tiling, boxes)


def as_rows(part: Call, rows_in: int, rows_out: int, run: Runner) -> Runner:
    """Shows a part's runner its operands as matrices."""
    shapes = (rows_in, part.columns), (rows_out, part.columns)
    return lambda x, out: run(x.view(shapes[0]), out.view(shapes[1]))


def same_as(part: Call) -> Composition:
    """For a call that is `part` under another name."""
    return Composition([part], lambda group, run: run)
