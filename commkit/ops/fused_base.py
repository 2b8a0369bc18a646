"""What the fused collectives share. Their `args` are (x, rank, params, early_signal, out)."""

import math
import operator
from ctypes import Structure
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit import dispatch
from commkit.call import (
    NO_QUANTISER,
    NO_SOURCE,
    Call,
    Fusion,
    Layout,
    Place,
    Runner,
    Shape,
    split_evenly,
)
from commkit.checks import (
    REAL_DTYPES,
    check_counts,
    check_flag,
    check_tensor,
    check_width,
    row_counts,
    whole_number,
)
from commkit.fusions.epilogues import EPILOGUES, STORE, Epilogue, are_wide
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams
from commkit.fusions.quantisers import Quantiser
from commkit.fusions.sources import Source
from commkit.group.group import Group
from commkit.kernels.kernel import Kernel
from commkit.kernels.plans import Target
from commkit.ops.base import Composition, Described, Function, Op, Question, Traffic, Zeros
from commkit.ops.fused_steps import around
from commkit.ops.plain import PlainOp
from commkit.outputs import Given, check_given, filled
from commkit.records import check_integers

OWN_RANK = "own"  # for a function that takes no rank


def fusion_number(params: FusionParams) -> int:
    """Dynamo makes some integers symbolic, and then miscompares them with enumerations."""
    given = params.fusion_op
    try:
        return operator.index(given._value_ if isinstance(given, FusionOp) else given)
    except TypeError:
        raise TypeError(f"fusion_op must be a FusionOp, not {given!r}") from None


def _check_rank(given: object, place: Place) -> None:
    if given is not OWN_RANK and given != place.rank:
        raise ValueError(
            f"rank must be the caller's rank within the group, {place.rank}, not {given!r}"
        )


def counts_of(rows: int, ranks: int, given: Shape | None) -> Shape:
    if given is None:
        return split_evenly(rows, ranks)
    check_counts(given, ranks)
    if sum(given) != rows:
        raise ValueError(
            f"there are {rows} rows, but the sum of scattered_num_tokens is {sum(given)}"
        )
    return given


def _given(out: object) -> Given:
    if not isinstance(out, FusedOutput):
        raise TypeError(f"out must be a FusedOutput, not {type(out).__name__}")
    return {name: getattr(out, name) for name in FusedOutput._fields}


def _set_operands(
    call: Call, rows: int, args: Structure, x: Tensor | None, params: FusionParams, out: FusedOutput
) -> None:
    """A step of a composition has only some of the parts that `params` name."""
    fusion = call.fusion
    assert fusion
    args.input = 0 if x is None else x.data_ptr()
    fusion.epilogue.set_arguments(args, call, params, out)
    if params.moe and fusion.source != NO_SOURCE:
        params.moe.set_arguments(args)
    if params.quant and fusion.quantiser != NO_QUANTISER:
        params.quant.set_arguments(args, rows, call.widths[0] if call.widths else call.columns)
        for name in params.quant.outputs:
            setattr(args, name, getattr(out, name).data_ptr())


class FusedOp(Op):
    needs_rows = takes_uneven_rows = True
    plain: ClassVar[PlainOp]  # the collective in the middle
    scatters: ClassVar[bool] = False  # the results have this rank's rows alone
    gathers: ClassVar[bool] = False  # and here the input has
    output: ClassVar[type[FusedOutput]] = FusedOutput

    def run(
        self,
        x: Tensor | None,
        rank: int,
        group: dispatch.GroupLike,
        backend: dispatch.BackendLike,
        params: FusionParams | None,
        early: bool | None,
        out: FusedOutput | None,
        dim: int = -1,
    ) -> Tensor | FusedOutput:
        early = early if early is None else check_flag("early_signal", early)
        if isinstance(params, FusionParams):
            if fusion_number(params):
                return dispatch.run(self, group, backend, (x, rank, params, early, out))
            if params.moe is not None:
                return dispatch.run(self, group, backend, (x, rank, params, early, out)).reduced
        _check_rank(rank, place := dispatch.place(group))
        if params is not None:
            self.epilogue(params)
        x = check_tensor("tensor", x)
        counts = None if params is None else self.given_counts(params)
        op, detail = self.unfused(
            place, Question(tuple(x.shape), x.dtype, dim, counts=counts), early
        )
        given = {} if out is None else dict(_given(out))
        target = given.pop(name := "gathered" if self.gathers else "reduced", None)
        check_given(given, {name: x}, x.device)
        return dispatch.run(op, group, backend, (x, detail, target))

    def unfused(
        self, place: Place, question: Question, early: bool | None
    ) -> tuple[PlainOp, object]:
        """The op that serves a call without a fusion, and its detail."""
        return self.plain, self.plain.detail(place, question)

    def is_sharded(self, params: FusionParams) -> bool:
        return False

    def given_counts(self, params: FusionParams) -> Shape | None:
        if params.scattered_num_tokens is None:
            return None
        splits = (
            self.scatters or self.is_sharded(params) or (self.gathers and fusion_number(params))
        )
        if not splits:
            raise ValueError("scattered_num_tokens has no meaning where no fusion splits the rows")
        return row_counts(params.scattered_num_tokens)

    def epilogue(self, params: object) -> Epilogue:
        """After the checks that need no tensor."""
        if not isinstance(params, FusionParams):
            raise TypeError(f"fusion_params must be a FusionParams, not {type(params).__name__}")
        number, known = fusion_number(params), EPILOGUES[self.family]
        if number and number not in known:
            shown = params.fusion_op.name if isinstance(params.fusion_op, FusionOp) else number
            names = " or ".join(FusionOp(each).name for each in known)
            raise ValueError(f"{self.name} takes fusion_op NONE or {names}, not {shown}")
        epilogue = known[number].variant(params) if number else STORE
        for name, default in epilogue.unused:
            value = getattr(params, name)
            if value is not default and (default is None or value != default):
                raise ValueError(f"{name} has no meaning with fusion_op {FusionOp(number).name}")
        if params.moe is not None and self.gathers:
            raise ValueError(f"moe has no meaning in {self.name}")
        if not (params.moe is None or isinstance(params.moe, Source)):
            raise TypeError(
                f"moe must be a source such as MoeReduce, not {type(params.moe).__name__}"
            )
        if not (params.quant is None or isinstance(params.quant, Quantiser)):
            raise TypeError(
                f"quant must be a quantiser such as FP8PerToken(), not {params.quant!r}"
            )
        return epilogue

    def call(
        self,
        epilogue: Epilogue,
        params: FusionParams,
        dtype: torch.dtype,
        ranks: int,
        matrix: Shape,
    ) -> Call:
        """Of the params' tensors, only the widths and dtypes of weights and MoE matter."""
        check_integers(params)
        check_width("tensor", matrix[1])
        sharded, widths = self.is_sharded(params), epilogue.widths(params, matrix[1])
        source = params.moe.header() if params.moe else NO_SOURCE
        quantiser = (
            params.quant.header((*widths, matrix[1])[0], dtype) if params.quant else NO_QUANTISER
        )
        fusion = Fusion(source, epilogue, quantiser, sharded, sharded and bool(params.keep_reduced))
        (rows, columns), given = matrix, self.given_counts(params)
        counts = counts_of(rows, ranks, given) if sharded or self.scatters or self.gathers else ()
        wide = are_wide(dtype, params.norm_weight, params.norm_weight_2, params.inner_norm_weight)
        return Call(
            self.family, dtype, ranks, rows, columns, counts, 0, widths, "SUM", fusion, False, wide
        )

    def describe(
        self,
        place: Place,
        x: Tensor | None,
        rank: int,
        params: FusionParams,
        early: bool | None,
        out: FusedOutput | None,
    ) -> Described:
        _check_rank(rank, place)
        rank = place.rank
        epilogue = self.epilogue(params)
        if params.moe is None:
            shape = tuple((like := check_tensor("tensor", x, dtypes=REAL_DTYPES)).shape)
        else:
            like, shape = params.moe.check(), params.moe.check_rows()
            if x is not None:
                check_tensor("tensor", x, shape=shape, dtypes=(like.dtype,), device=like.device)
        is_split = self.scatters or self.gathers or self.is_sharded(params)
        if not shape or (is_split and len(shape) != 2):
            raise ValueError(f"tensor must have shape [T, H], not {list(shape)}")
        total, columns = whole_number("total_num_tokens", params.total_num_tokens), shape[-1]
        rows = self.whole_rows(shape, total, self.given_counts(params))
        call = self.call(epilogue, params, like.dtype, place.size, (rows, columns))
        epilogue.check(params, like)
        if params.quant:
            params.quant.check_tensors(like.device)
        shapes, quantised = self.result_sizes(call, rank, shape, params, total)
        results = {name: Layout(shapes[name], call.dtype) for name in epilogue.outputs(params)}
        results |= quantised
        if out is not None:
            check_given(_given(out), results, like.device)
        return Described(
            call if early is None else call._replace(early_signal=early), like.device, results
        )

    def whole_rows(self, shape: Shape, total: int, counts: Shape | None) -> int:
        """For an input of `shape`. The other two are the params'."""
        return (total or sum(counts or ())) if self.gathers else math.prod(shape[:-1])

    def result_sizes(
        self, call: Call, rank: int, shape: Shape, params: FusionParams, total: int
    ) -> tuple[dict[str, Shape], dict[str, Layout]]:
        """The epilogue's results and the quantiser's, after the checks of the inputs' rows."""
        assert call.fusion
        epilogue, quant = call.fusion.epilogue, params.quant
        whole = (call.rows, call.columns) if self.gathers else shape
        own = (call.counts[rank], call.columns) if call.counts else shape
        if self.gathers and (total < 0 or shape != own):
            has_counts = params.scattered_num_tokens is not None
            source = "scattered_num_tokens" if has_counts else f"total_num_tokens={total}"
            raise ValueError(f"{source} gives rank {rank} {own[0]} rows, but tensor has {shape[0]}")
        if total and total != call.rows:
            raise ValueError(f"total_num_tokens is {total}, but tensor has {call.rows} rows")
        epilogue.check_rows(params, whole, own)
        shapes = epilogue.shapes(call, leading := (own if self.scatters else whole)[:-1], own)
        if quant is None:
            return shapes, {}
        layouts = quant.layouts(leading, shapes["norm"][-1])
        return shapes, dict(zip(quant.outputs, layouts, strict=True))

    def trace(self, traced: Function, place: Place, *args: Any) -> FusedOutput:
        x, rank, params, early, out = args
        _check_rank(rank, place)
        names = self.epilogue(params).outputs(params)
        names += params.quant.outputs if params.quant is not None else ()
        tensors = traced(x, place.rank, params, early, None)
        results, given = dict(zip(names, tensors)), {} if out is None else _given(out)  # noqa: B905
        check_given(given, results, tensors[0].device)
        return self.output(**filled(given, results))

    def results(self, run: Function, *args: Any) -> list[Tensor]:
        out, params = run(*args), args[2]
        names = (
            *self.epilogue(params).outputs(params),
            *(params.quant.outputs if params.quant else ()),
        )
        return [getattr(out, name) for name in names]

    def summary(self, call: Call, x: object, rank: int, p: FusionParams, *_: object) -> str:
        numbers = f"eps={p.eps!r}, eps_2={p.eps_2!r}, weight_bias={p.weight_bias!r}"
        return f"{[call.rows, call.columns]}, {numbers}"

    def traffic(self, call: Call) -> Traffic:
        return self.plain.traffic(call)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        return self.plain.kernel(largest, protocol, target)

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        return partial(_set_operands, call, call.counts[group.rank] if self.scatters else call.rows)

    def compositions(self, call: Call) -> list[Composition]:
        rows = call.counts if self.scatters else (call.rows,) * call.ranks
        return [
            Composition([call.part(self.plain.name)], lambda *parts: around(call, rows, *parts), 2)
        ]

    def fits(self, method: Function, call: Call) -> bool:
        """A provider's method may be older than these forms, and would pass over them."""
        is_sandwich = call.fusion and call.fusion.epilogue.name == "sandwich_norm"
        is_usual = not call.counts or call.counts == split_evenly(call.rows, call.ranks)
        return is_usual and not (is_sandwich or call.wide_weights)

    def through(self, method: Function, call: Call, group: Group) -> Runner:
        def run(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
            if params.add_in is not None and out.residual is not None:
                params = replace(params, add_in=params.add_in.expand_as(out.residual).contiguous())
            result = method(x, group.rank, group, fusion_params=params)
            result = FusedOutput(reduced=result) if isinstance(result, Tensor) else result
            for name, target in vars(out).items():
                if target is not None:
                    target.copy_(getattr(result, name))

        return run

    def baseline(self, call: Call, zeros: Zeros, peers: ProcessGroup | None) -> Function:
        return self.plain.baseline(call, zeros, peers)
