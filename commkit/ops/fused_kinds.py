"""Tells the usual fused calls apart by all but their number of rows.

These are the calls of an engine's every layer: no MoE, no add_in, and tensors as kernels want them.
All calls of one kind pass the same checks, but for those of their rows.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from commkit.fusions.epilogues import WEIGHTS
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.guards import Guards, can_guard
from commkit.records import signature

_WITH_ROWS = "tensor", "residual", "out.norm", "out.residual", "out.reduced", "out.quant"
_SIZES = "total_num_tokens", "scattered_num_tokens"
of_output = operator.attrgetter(*FusedOutput._fields)

Pick = Callable[[tuple[object, ...]], tuple]


class _Form(NamedTuple):
    """Of the calls whose arguments have the same types."""

    tensors: Pick  # those with rows first
    constants: Pick
    guards: Guards


class Kinds:
    def __init__(self, *fields: str) -> None:
        """For params that differ in no more than these fields and `quant`."""
        self._names = "tensor", *fields, *(f"out.{name}" for name in FusedOutput._fields)
        self._of_params, self._form = operator.attrgetter(*fields), lru_cache(64)(self._new_form)

    def _new_form(self, *types: type) -> _Form | None:
        places = {self._names[i]: i for i, each in enumerate(types) if issubclass(each, Tensor)}
        if not can_guard(types[i] for i in places.values()):
            return None
        constants = [i for i in range(len(types)) if self._names[i] not in (*places, *_SIZES)]
        with_rows = [places.pop(name) for name in _WITH_ROWS if name in places]
        if 0 not in with_rows or not places or not set(places) <= set(WEIGHTS):
            return None
        tensors = operator.itemgetter(*with_rows, *places.values())
        return _Form(tensors, operator.itemgetter(*constants), Guards(len(with_rows), 2))

    def of(self, x: object, params: FusionParams, out: object, is_split: bool) -> tuple | None:
        """None for any other call. It holds no tensor."""
        if params.moe is not None or (out is not None if is_split else params.total_num_tokens):
            return None
        values = (x,) + self._of_params(params) + (() if out is None else of_output(out))
        if (form := self._form(*map(type, values))) is None:
            return None
        tensors, constants, guards = form
        if (kind := guards.kind_of(tensors(values), not is_split)) is None:
            return None
        return kind, constants(values), type(out), params.quant is None or signature(params.quant)
