"""The node that the pass puts into vLLM's graphs. Like vLLM's own, it names its group."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.core.op import Output
from commkit.core.shapes import ceil_div
from commkit.fusions.quantisers import (
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    Quantiser,
    ScaleLayout,
)
from commkit.integrations.engine import all_reduce_norm
from commkit.integrations.vllm.microbatches import handed_off

groups: dict[str, ProcessGroup] = {}  # by vLLM's name
# How a group's scales lie: row-major, or column-major with columns padded to four or not at all.
ROWS, PADDED_COLUMNS, COLUMNS = "rows", "padded_columns", "columns"


def _quantiser(spec: str, scale: Tensor | None) -> Quantiser | None:
    """`spec` is "none", "static", "token", "nvfp4" or "group SIZE POWER_OF_TWO LAYOUT"."""
    kind, *options = spec.split()
    if kind == "group":
        return FP8PerGroup(int(options[0]), options[1] == "True", options[2] != ROWS)
    if kind in ("static", "nvfp4"):
        assert scale is not None
        return FP8Static(scale) if kind == "static" else NVFP4(scale, ScaleLayout.SWIZZLED_128x4)
    return {"none": None, "token": FP8PerToken()}[kind]


def _in_vllms_layout(name: str, x: Tensor, spec: str, hidden: int) -> Tensor:
    if name == "scale" and spec == "nvfp4":  # a word for each four blocks of 16
        return x.view(torch.int32).view(-1, ceil_div(hidden, 64))
    is_padded = name == "scale" and spec.endswith(f" {COLUMNS}")
    return x.new_empty_strided(x.shape, (1, x.shape[0])).copy_(x) if is_padded else x


def _run(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    inner_weight: Tensor | None,
    scale: Tensor | None,
    eps: float,
    weight_bias: float,
    quant: str,
    outputs: str,
    group: str,
) -> list[Tensor]:
    names = outputs.split()
    with handed_off():
        out = all_reduce_norm(
            groups[group],
            x,
            residual=residual,
            norm_weight=weight,
            inner_norm_weight=inner_weight,
            eps=eps,
            weight_bias=weight_bias,
            quant=_quantiser(quant, scale),
            keep_norm="norm" in names,
            keep_reduced="reduced" in names,
        )
    return [_in_vllms_layout(name, getattr(out, name), quant, x.shape[-1]) for name in names]


def _fake(x: Tensor, *rest: object) -> list[Tensor]:
    quant, names, shape = str(rest[6]), str(rest[7]).split(), tuple(x.shape)
    layouts = dict.fromkeys(("norm", "residual", "reduced"), Output(shape, x.dtype))
    if quantiser := _quantiser(quant, x):
        layouts.update(
            zip(quantiser.outputs, quantiser.describe(shape[:-1], shape[-1]), strict=True)
        )
    new = {n: x.new_empty_strided(a.shape, a.strides, dtype=a.dtype) for n, a in layouts.items()}
    return [_in_vllms_layout(name, new[name], quant, shape[-1]) for name in names]


_library = torch.library.Library("commkit", "FRAGMENT")
_library.define("vllm_norm" + torch.library.infer_schema(_run, mutates_args=()))
_library.impl("vllm_norm", _run, "CompositeExplicitAutograd")
torch.library.register_fake("commkit::vllm_norm", _fake, lib=_library)
OP = torch.ops.commkit.vllm_norm.default
