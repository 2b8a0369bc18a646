"""Tells fused calls apart by all but their rows. Those of one kind pass the same other checks."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from torch import Tensor

from commkit.fusions.epilogues import WEIGHTS
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.guards import Guards, can_guard, without_sizes
from commkit.records import signature

_OUT = tuple(f"out.{name}" for name in FusedOutput._fields)
_WITH_ROWS = "tensor", "residual", "add_in", *_OUT
_APART = "total_num_tokens", "scattered_num_tokens", "quant", "moe"  # sizes, and records
of_output = operator.attrgetter(*FusedOutput._fields)


def _picker(places: Sequence[int]) -> Callable[[tuple], tuple]:
    """`itemgetter`, but with a tuple for any number of places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda values: tuple([values[place] for place in places])


class _Form:
    """Of the calls whose arguments have the same types."""

    def __init__(self, names: Sequence[str], *types: type) -> None:
        tensors = [i for i, each in enumerate(types) if issubclass(each, Tensor)]
        with_rows = [i for i in tensors if names[i] in _WITH_ROWS]
        weights = [i for i in tensors if names[i] in WEIGHTS]
        others = sorted({*range(len(types))} - {*with_rows, *weights})
        constants = [i for i in others if names[i] not in _APART]
        if {*constants} & {*tensors}:  # such a call takes every check each time
            raise TypeError("no key can hold a tensor's value")
        self.tensors, self.constants = _picker(with_rows + weights), _picker(constants)
        self._with_rows = len(with_rows)
        is_guarded = with_rows and can_guard(types[i] for i in with_rows + weights)
        self.guards = Guards(len(with_rows), 2) if is_guarded else None

    def unguarded(self, x: Tensor | None, tensors: Sequence[Tensor]) -> Hashable:
        """The kind of tensors that no guard takes. A vector's width is its only size."""
        with_rows, weights = tensors[: self._with_rows], tensors[self._with_rows :]
        row = x is None or (x.shape[1:], x.shape[-1:])
        return row, *map(without_sizes, with_rows), *map(signature, weights)


class Kinds:
    def __init__(self, *fields: str) -> None:
        """For params that differ in no more than these fields."""
        names = "tensor", *fields, *_OUT
        self._of_params = operator.attrgetter(*fields)
        self._form = lru_cache(64)(lambda *types: _Form(names, *types))

    def of(self, x: Tensor | None, params: FusionParams, out: FusedOutput | None) -> tuple:
        """It holds no tensor."""
        values = (x,) + self._of_params(params) + (() if out is None else of_output(out))
        form = self._form(*map(type, values))
        tensors, quant, moe = form.tensors(values), params.quant, params.moe
        return (
            form,
            (form.guards and form.guards.kind_of(tensors)) or form.unguarded(x, tensors),
            form.constants(values),
            type(out),
            quant is None or signature(quant),
            moe is None or moe.kind(),
        )
