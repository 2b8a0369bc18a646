"""Tells dense tensors apart by all but their number of rows, in a few microseconds."""

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

from torch import Tensor
from torch.nn import Parameter

from commkit import _torch
from commkit.call import PACKET_BYTES, strides_of
from commkit.dense import is_dense

_MOST_KINDS = 16  # a model has a few widths


def can_guard(types: Iterable[type]) -> bool:
    return all(each in (Tensor, Parameter) for each in types)


def without_sizes(x: Tensor) -> Hashable:
    """What decides a tensor's checks and copies, for one that no guard takes."""
    return x.dim(), x.dtype, x.device, x.layout, x.is_nested, x.requires_grad, is_dense(x)


class Guards:
    """For lists of one length, of types that pass `can_guard`."""

    def __init__(self, with_rows: int, least_dims: int = 1) -> None:
        """The first `with_rows` of a list may have any rows, and need no gradient.

        `least_dims` is for the very first.
        """
        self._with_rows, self._least_dims = with_rows, least_dims
        self._kinds: list[tuple[object, ...]] = []

    def kind_of(self, tensors: Sequence[Tensor]) -> Hashable | None:
        """None unless a kernel can take them as they are. It holds no tensor."""
        for x in tensors:  # a sparse one raises, and the checks will name it
            if x.is_nested or (address := x.data_ptr()) % PACKET_BYTES:
                return None
            if not address and x.numel():
                return None
        for kind in self._kinds:
            if all(map(_torch.passes_guard, kind, tensors)):
                return kind
        return self._new_kind(tensors)

    def _new_kind(self, tensors: Sequence[Tensor]) -> Hashable | None:
        if tensors[0].dim() < self._least_dims:
            return None
        if not all(is_dense(x) and x.stride() == strides_of(x.shape) for x in tensors):
            return None
        if any(x.requires_grad or not x.dim() for x in tensors[: self._with_rows]):
            return None
        kind = tuple([_torch.guard(x, i < self._with_rows) for i, x in enumerate(tensors)])
        self._kinds[:] = kind, *self._kinds[: _MOST_KINDS - 1]
        return kind


@lru_cache(64)
def _guards(*types: type) -> Guards | None:
    return Guards(len(types)) if types and can_guard(types) else None


def kind_of(tensors: Sequence[Tensor]) -> Hashable | None:
    """Of tensors that all have the same rows. None for anything else."""
    guards = _guards(*map(type, tensors))
    kind = guards and guards.kind_of(tensors)
    return kind if kind and len({x.shape[0] for x in tensors}) == 1 else None
