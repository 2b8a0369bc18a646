"""Arguments reduced to what decides their checks, their route and their copies."""

from typing import get_args

import torch
from torch import Tensor

from commkit.api.dense import is_dense
from commkit.fusion import FusionOp, FusionParams, Moe, Quantiser, ScaleLayout

_PLAIN = frozenset({type(None), bool, int, float, FusionOp, ScaleLayout})
_RECORDS = (FusionParams, *get_args(Quantiser), *get_args(Moe))


def signature(value: object) -> object:
    """Holds no tensor. Types count, since 128 and 128.0 are equal and only one may be valid."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return Tensor  # no route has this key, so the checks will name it
        return value.shape, value.dtype, value.device, value.requires_grad, is_dense(value)
    if not isinstance(value, _RECORDS):
        return type(value), value
    fields = vars(value).values()
    return (
        type(value),
        *map(type, fields),
        *[x if type(x) in _PLAIN else signature(x) for x in fields],
    )
