"""Tells the usual fused calls apart by all but their number of rows, in a few microseconds.

These are the calls of an engine's every layer: no MoE, no split rows, and tensors as kernels want
them. All calls of one kind pass the same checks, so only the first takes them.
"""

import operator
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor
from torch.nn import Parameter

from commkit import _torch
from commkit.call import PACKET_BYTES
from commkit.dense import is_dense
from commkit.fusions.epilogues import WEIGHTS
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.records import signature

_WITH_ROWS = "tensor", "residual", "out.norm", "out.residual", "out.reduced", "out.quant"
_MOST_GUARDS = 16  # of a form: a model has a few widths
of_output = operator.attrgetter(*FusedOutput._fields)

Pick = Callable[[tuple[object, ...]], tuple]


class _Form(NamedTuple):
    """Of the calls whose arguments have the same types."""

    tensors: Pick  # those with rows first
    with_rows: int
    constants: Pick
    guards: list[tuple[object, ...]]  # one for each tensor


class Kinds:
    def __init__(self, *fields: str) -> None:
        """For params that differ in no more than these fields and `quant`."""
        self._names = "tensor", *fields, *(f"out.{name}" for name in FusedOutput._fields)
        self._of_params, self._form = operator.attrgetter(*fields), lru_cache(64)(self._new_form)

    def _new_form(self, *types: type) -> _Form | None:
        if any(issubclass(each, Tensor) and each not in (Tensor, Parameter) for each in types):
            return None
        places = {self._names[i]: i for i, each in enumerate(types) if issubclass(each, Tensor)}
        constants = [i for i in range(len(types)) if i not in places.values()]
        with_rows = [places.pop(name) for name in _WITH_ROWS if name in places]
        if 0 not in with_rows or not places or not set(places) <= set(WEIGHTS):
            return None
        tensors = operator.itemgetter(*with_rows, *places.values())
        return _Form(tensors, len(with_rows), operator.itemgetter(*constants), [])

    def of(self, x: Tensor, params: FusionParams, out: FusedOutput | None) -> Hashable | None:
        """None for any other call. It holds no tensor."""
        if params.moe is not None or params.residual_reduce_scattered or params.total_num_tokens:
            return None
        values = (x,) + self._of_params(params) + (() if out is None else of_output(out))
        if (form := self._form(*map(type, values))) is None or x.dim() != 2:
            return None
        pick, with_rows, constants, known = form
        tensors = pick(values)
        for each in tensors:  # a sparse one raises, and the checks will name it
            if each.is_nested or not (address := each.data_ptr()) or address % PACKET_BYTES:
                return None
        for guards in known:
            if all(map(_torch.passes_guard, guards, tensors)):
                break
        else:
            if not all(map(is_dense, tensors)) or any(t.dim() != 2 for t in tensors[:with_rows]):
                return None
            guards = tuple([_torch.guard(t, i < with_rows) for i, t in enumerate(tensors)])
            known[:] = guards, *known[: _MOST_GUARDS - 1]
        rows = x.shape[0]
        for each in tensors[1:with_rows]:
            if each.shape[0] != rows:
                return None
        return guards, constants(values), type(out), params.quant is None or signature(params.quant)
