"""What the fused collectives share. Their `args` are (x, rank, params, early_signal)."""

import math
import operator
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from ctypes import Structure
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit import dispatch, reference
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
from commkit.cases import Case, Problem, require_close_norm, require_same_bits
from commkit.checks import REAL_DTYPES, check_flag, check_tensor, check_width
from commkit.dense import allocator, dense
from commkit.fusions.epilogues import EPILOGUES, STORE, Epilogue
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams
from commkit.fusions.quantisers import Quantiser
from commkit.fusions.sources import Source
from commkit.group.group import Group
from commkit.kernels.kernel import Kernel
from commkit.kernels.plans import Target
from commkit.ops.base import Composition, Described, Function, Op, Question, Traffic, Zeros
from commkit.ops.fused_steps import around
from commkit.ops.plain import PlainOp
from commkit.records import check_integers, map_tensors, signature


def _fusion_number(params: FusionParams) -> int:
    """Dynamo makes some integers symbolic, and then miscompares them with enumerations."""
    given = params.fusion_op
    try:
        return operator.index(given.value if isinstance(given, FusionOp) else given)
    except TypeError:
        raise TypeError(f"fusion_op must be a FusionOp, not {given!r}") from None


def _check_rank(given: object, place: Place) -> None:
    if given != place.rank:
        raise ValueError(
            f"rank must be the caller's rank within the group, {place.rank}, not {given!r}"
        )


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.view(-1, x.shape[-1])


def _as_runners_take(params: FusionParams, own_rows: slice | None) -> FusionParams:
    """`params` itself if nothing has to change. `own_rows` is this rank's part of `add_in`."""
    if own_rows and params.add_in is not None:
        params = replace(params, add_in=params.add_in[own_rows])
    params = map_tensors(params, dense)
    for name in ("residual", "add_in"):
        if (x := getattr(params, name)) is not None and x.dim() != 2:
            params = replace(params, **{name: _as_matrix(x)})  # type: ignore[arg-type]
    if params.quant and (quant := map_tensors(params.quant, Tensor.float)) is not params.quant:
        params = replace(params, quant=quant)
    return params


class FusedOp(Op):
    needs_rows = takes_uneven_rows = True
    plain: ClassVar[PlainOp]  # the collective in the middle
    scatters: ClassVar[bool] = False  # the results have this rank's rows alone
    gathers: ClassVar[bool] = False  # and here the input has

    def run(
        self,
        x: Tensor | None,
        rank: int,
        group: dispatch.GroupLike,
        backend: dispatch.BackendLike,
        params: FusionParams | None,
        early: bool | None,
        dim: int = -1,
    ) -> Tensor | FusedOutput:
        early = early if early is None else check_flag("early_signal", early)
        if isinstance(params, FusionParams) and (_fusion_number(params) or params.moe is not None):
            out = dispatch.run(self, group, backend, (x, rank, params, early))
            return out if _fusion_number(params) else out.reduced
        _check_rank(rank, place := dispatch.place(group))
        if params is not None:
            self.epilogue(params)
        x = check_tensor("tensor", x)
        op, detail = self.unfused(place, Question(tuple(x.shape), x.dtype, dim), early)
        return dispatch.run(op, group, backend, (x, detail, None))

    def unfused(
        self, place: Place, question: Question, early: bool | None
    ) -> tuple[PlainOp, object]:
        """The op that serves a call without a fusion, and its detail."""
        return self.plain, self.plain.detail(place, question)

    def is_sharded(self, params: FusionParams) -> bool:
        return False

    def epilogue(self, params: object) -> Epilogue:
        """After the checks that need no tensor."""
        if not isinstance(params, FusionParams):
            raise TypeError(f"fusion_params must be a FusionParams, not {type(params).__name__}")
        number, known = _fusion_number(params), EPILOGUES[self.name]
        if number and number not in known:
            shown = params.fusion_op.name if isinstance(params.fusion_op, FusionOp) else number
            names = " or ".join(FusionOp(each).name for each in known)
            raise ValueError(f"{self.name} takes fusion_op NONE or {names}, not {shown}")
        epilogue = known[number] if number else STORE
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
        """Of the params' tensors, only the widths of weights and the dtypes of MoE matter."""
        check_integers(params)
        check_width("tensor", matrix[1])
        sharded, widths = self.is_sharded(params), epilogue.widths(params, matrix[1])
        source = params.moe.header() if params.moe else NO_SOURCE
        quantiser = (
            params.quant.header((*widths, matrix[1])[0], dtype) if params.quant else NO_QUANTISER
        )
        fusion = Fusion(source, epilogue, quantiser, sharded, sharded and bool(params.keep_reduced))
        counts = split_evenly(matrix[0], ranks) if sharded or self.scatters or self.gathers else ()
        return Call(self.name, dtype, ranks, matrix[0], matrix[1], counts, 0, widths, "SUM", fusion)

    def key(
        self, x: Tensor | None, rank: int, params: FusionParams, early: bool | None
    ) -> Hashable:
        return signature(x), rank, signature(params), early

    def describe(
        self, place: Place, x: Tensor | None, rank: int, params: FusionParams, early: bool | None
    ) -> Described:
        _check_rank(rank, place)
        epilogue = self.epilogue(params)
        if params.moe is None:
            shape = tuple((like := check_tensor("tensor", x, dtypes=REAL_DTYPES)).shape)
        else:
            like, shape = params.moe.check()
            if x is not None:
                check_tensor("tensor", x, shape=shape, dtypes=(like.dtype,), device=like.device)
        is_split = self.scatters or self.gathers or self.is_sharded(params)
        if not shape or (is_split and len(shape) != 2):
            raise ValueError(f"tensor must have shape [T, H], not {list(shape)}")
        total, columns = params.total_num_tokens, shape[-1]
        whole = (total, columns) if self.gathers else shape
        call = self.call(epilogue, params, like.dtype, place.size, (math.prod(whole[:-1]), columns))
        own = (call.counts[rank], columns) if is_split else shape
        if self.gathers and (total < 0 or shape != own):
            raise ValueError(
                f"total_num_tokens={total} gives rank {rank} {own[0]} rows, "
                f"but tensor has {shape[0]}"
            )
        if total and total != call.rows:
            raise ValueError(f"total_num_tokens is {total}, but tensor has {call.rows} rows")
        epilogue.check(params, like, whole, own)

        leading = (own if self.scatters else whole)[:-1]
        shapes = epilogue.shapes(call, leading, own)
        results = {name: Layout(shapes[name], like.dtype) for name in epilogue.outputs(params)}
        if quant := params.quant:
            quant.check_tensors(like.device)
            results.update(
                zip(quant.outputs, quant.layouts(leading, shapes["norm"][-1]), strict=True)
            )
        return Described(
            call if early is None else call._replace(early_signal=early), like.device, results
        )

    def wrap(
        self,
        described: Described,
        run: Runner,
        rank: int,
        x: Tensor | None,
        _: int,
        params: FusionParams,
        early: object,
    ) -> Function:
        counts, own_rows = described.call.counts, None
        if counts and params.add_in is not None and len(params.add_in) != counts[rank]:
            own_rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        new = [
            (name, allocator(each, described.device)) for name, each in described.results.items()
        ]

        def as_given(
            x: Tensor | None, rank: int, params: FusionParams, early: object
        ) -> FusedOutput:
            out = FusedOutput()
            for name, allocate in new:
                setattr(out, name, allocate())
            run(x, params, out)
            return out

        def adapted(
            x: Tensor | None, rank: int, params: FusionParams, early: object
        ) -> FusedOutput:
            results = {name: allocate() for name, allocate in new}
            flat = {name: t if name == "scale" else _as_matrix(t) for name, t in results.items()}
            source = x if x is None else _as_matrix(dense(x))
            run(source, _as_runners_take(params, own_rows), FusedOutput(**flat))
            return FusedOutput(**results)

        fits = x is None or (x.dim() == 2 and dense(x) is x)
        return as_given if fits and _as_runners_take(params, own_rows) is params else adapted

    def trace(
        self,
        traced: Function,
        place: Place,
        x: Tensor | None,
        rank: int,
        params: FusionParams,
        early: object,
    ) -> FusedOutput:
        _check_rank(rank, place)
        names = self.epilogue(params).outputs(params)
        names += params.quant.outputs if params.quant is not None else ()
        return FusedOutput(**dict(zip(names, traced(x, rank, params, early))))  # noqa: B905

    def results(self, run: Function, *args: Any) -> list[Tensor]:
        out, params = run(*args), args[2]
        names = (
            *self.epilogue(params).outputs(params),
            *(params.quant.outputs if params.quant else ()),
        )
        return [getattr(out, name) for name in names]

    def summary(self, call: Call, x: object, rank: int, p: FusionParams, early: object) -> str:
        return f"{[call.rows, call.columns]}, {p.eps=}, {p.eps_2=}, {p.weight_bias=}".replace(
            "p.", ""
        )

    def traffic(self, call: Call) -> Traffic:
        return self.plain.traffic(call)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        return self.plain.kernel(largest, protocol, target)

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        assert call.fusion
        epilogue, rows = (
            call.fusion.epilogue,
            call.counts[group.rank] if self.scatters else call.rows,
        )
        has_source, quantises = (
            call.fusion.source != NO_SOURCE,
            call.fusion.quantiser != NO_QUANTISER,
        )
        width = (*call.widths, call.columns)[0]

        def set_fused(
            args: Structure, x: Tensor | None, params: FusionParams, out: FusedOutput
        ) -> None:
            args.input = 0 if x is None else x.data_ptr()
            epilogue.set_arguments(args, call, params, out)
            if has_source and params.moe:
                params.moe.set_arguments(args)
            if quantises and params.quant:
                params.quant.set_arguments(args, rows, width)
                for name in params.quant.outputs:
                    setattr(args, name, getattr(out, name).data_ptr())

        return set_fused

    def compositions(self, call: Call) -> list[Composition]:
        rows = call.counts if self.scatters else (call.rows,) * call.ranks
        return [
            Composition([call.part(self.plain.name)], lambda *parts: around(call, rows, *parts), 2)
        ]

    def through(self, method: Function, call: Call, group: Group) -> Runner:
        def run(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
            result = method(x, group.rank, group, fusion_params=params)
            result = FusedOutput(reduced=result) if isinstance(result, Tensor) else result
            for name, target in vars(out).items():
                if target is not None:
                    target.copy_(getattr(result, name))

        return run

    def explained(self, place: Place, question: Question) -> Call:
        params, shape = question.params or FusionParams(), question.shape
        epilogue = self.epilogue(params)
        if not (params.fusion_op or params.moe):
            op, detail = self.unfused(place, question, None)
            return op.call(place, shape, question.dtype, detail)[0]
        if not shape or question.dtype not in REAL_DTYPES:
            raise ValueError(
                f"{self.name} takes rows of floats, not {list(shape)} of {question.dtype}"
            )
        rows = params.total_num_tokens or math.prod(shape[:-1]) * (
            place.size if self.gathers else 1
        )
        return self.call(epilogue, params, question.dtype, place.size, (rows, shape[-1]))

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype)

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        def is_ours(p: FusionParams) -> bool:
            number = FusionOp(_fusion_number(p))
            return number in EPILOGUES[self.name] if number else bool(p.moe) and not self.gathers

        examples = [
            replace(p, total_num_tokens=case.shape[0] * bool(p.fusion_op))
            for p in fusions
            if is_ours(p)
        ]
        return [
            self.explained(Place(0, ranks), Question(case.shape, case.dtype, params=p))
            for p in examples
        ]

    @abstractmethod
    def example(self, problem: Problem, base: FusionParams) -> list[FusionParams]:
        """Every rank's params, with the epilogue's tensors."""

    def draw(self, problem: Problem) -> None:
        case, (tokens, hidden) = problem.case, problem.case.shape
        rows = problem.counts if self.gathers else (tokens,) * problem.ranks
        problem.inputs = [problem.addends((count, hidden)) for count in rows]
        base = replace(
            FusionParams(FusionOp(min(EPILOGUES[self.name])), quant=case.quant),
            **case.options,  # type: ignore[arg-type]
        )
        params = self.example(problem, base) if base.fusion_op else [base] * problem.ranks
        if case.moe:
            params = [
                replace(p, moe=case.moe.example(problem, tokens, hidden, case.experts))
                for p in params
            ]
        problem.params = params

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        return problem.inputs[rank], rank, problem.params[rank], None

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        return method(problem.inputs[rank], rank, group, fusion_params=problem.params[rank])

    def expected(self, problem: Problem, rank: int) -> object:
        return getattr(reference, self.name)(problem.inputs, problem.params)[rank]

    def check(self, case: Case, result: Any, expected: Any) -> None:
        if isinstance(expected, Tensor):
            return require_same_bits(f"{case}", result, expected)
        if case.quant and result.norm is not None:  # of the kernel's own norm
            expected.quant, expected.scale = reference.quantise(result.norm, case.quant)
        for name, wanted in vars(expected).items():
            got, label = getattr(result, name), f"{name} of {case}"
            if got is not None and wanted is not None:
                (require_close_norm if "norm" in name else require_same_bits)(label, got, wanted)
            elif got is not wanted:
                raise AssertionError(f"{label} is {'missing' if got is None else 'not None'}")

    def baseline(self, call: Call, zeros: Zeros, peers: ProcessGroup | None) -> Function:
        return self.plain.baseline(call, zeros, peers)
