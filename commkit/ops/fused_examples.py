"""Examples of the fused ops, for explain, prepare, the conformance suite and the commands."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from commkit import reference
from commkit.call import Call, Place
from commkit.cases import Case, Problem, require_close_norm, require_same_bits
from commkit.checks import REAL_DTYPES
from commkit.fusions.epilogues import EPILOGUES
from commkit.fusions.params import FusionOp, FusionParams
from commkit.ops.base import Function, Question
from commkit.ops.fused_base import fusion_number
from commkit.ops.fused_routes import RoutedOp


class ExemplifiedOp(RoutedOp):
    def explained(self, place: Place, question: Question) -> Call:
        params, shape = question.params or FusionParams(), question.shape
        if question.counts:
            params = replace(params, scattered_num_tokens=question.counts)
        epilogue = self.epilogue(params)
        if not (params.fusion_op or params.moe):
            question = question._replace(counts=self.given_counts(params))
            op, detail = self.unfused(place, question, None)
            return op.call(place, shape, question.dtype, detail)[0]
        if not shape or question.dtype not in REAL_DTYPES:
            raise ValueError(
                f"{self.name} takes rows of floats, not {list(shape)} of {question.dtype}"
            )
        rows = params.total_num_tokens or sum(self.given_counts(params) or ())
        rows = rows or math.prod(shape[:-1]) * (place.size if self.gathers else 1)
        return self.call(epilogue, params, question.dtype, place.size, (rows, shape[-1]))

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype)

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        def is_ours(p: FusionParams) -> bool:
            number = FusionOp(fusion_number(p))
            return number in EPILOGUES[self.family] if number else bool(p.moe) and not self.gathers

        examples = [
            replace(
                p, total_num_tokens=case.shape[0] * bool(p.fusion_op), scattered_num_tokens=None
            )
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
            FusionParams(FusionOp(min(EPILOGUES[self.family])), quant=case.quant),
            scattered_num_tokens=case.counts,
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
        return problem.inputs[rank], rank, problem.params[rank], None, None

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        return method(problem.inputs[rank], rank, group, fusion_params=problem.params[rank])

    def expected(self, problem: Problem, rank: int) -> object:
        return getattr(reference, self.family)(problem.inputs, problem.params)[rank]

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
