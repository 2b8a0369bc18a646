"""A fusion as separate steps: the source, any provider's plain collective, and the epilogue.

On a GPU the steps are the kernels of the fused path without an exchange, so they give the same
bits. Torch does the work on the CPU, and for the shapes and dtypes that no kernel takes.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from commkit.call import NO_QUANTISER, NO_SOURCE, Call, Fusion, Runner, Shape
from commkit.fusions.epilogues import QUANTISE, STORE
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.group.group import Group
from commkit.kernels.launcher import launcher_of


def around(
    call: Call, rows_by_rank: Shape, group: Group, exchange: Runner, gather: Runner | None = None
) -> Runner:
    """`exchange` leaves each rank its `rows_by_rank`. A sharded fusion then gathers their norms."""
    assert call.fusion
    fusion, rows = call.fusion, rows_by_rank[group.rank]
    early, late = (NO_QUANTISER, fusion.quantiser) if gather else (fusion.quantiser, NO_QUANTISER)
    source = local_step(call, group, call.rows, Fusion(fusion.source, STORE, NO_QUANTISER))
    epilogue = local_step(call, group, rows, Fusion(NO_SOURCE, fusion.epilogue, early))
    quantiser = local_step(call, group, call.rows, Fusion(NO_SOURCE, QUANTISE, late))

    def new(count: int) -> Tensor:
        return torch.empty((count, call.columns), dtype=call.dtype, device=group.device)

    def run(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
        if params.moe:
            source(x, params, FusedOutput(reduced=(x := new(call.rows))))
        kept = out.reduced if out.gathered is None else out.gathered
        exchange(x, exchanged := new(rows) if kept is None or gather else kept)
        if not gather:
            epilogue(exchanged, params, replace(out, reduced=None, gathered=None))
            return
        own_norm, norm = new(rows), new(call.rows) if out.norm is None else out.norm
        epilogue(exchanged, params, FusedOutput(own_norm, out.residual))
        gather(own_norm, norm)
        if kept is not None:
            gather(exchanged, kept)
        quantiser(norm, params, FusedOutput(quant=out.quant, scale=out.scale))

    return run


def local_step(call: Call, group: Group, rows: int, fusion: Fusion) -> Runner:
    is_copy = fusion.epilogue in (STORE, QUANTISE) and fusion.source == NO_SOURCE
    if not rows or (is_copy and fusion.quantiser == NO_QUANTISER):
        return lambda x, params, out: None
    local = call._replace(
        op="fused_all_reduce", rows=rows, counts=(), fusion=fusion, early_signal=None
    )
    return launcher_of(group).local(local) or partial(_in_torch, fusion, call.dtype)


def _in_torch(
    fusion: Fusion, dtype: torch.dtype, x: Tensor | None, params: FusionParams, out: FusedOutput
) -> None:
    if params.moe and fusion.source != NO_SOURCE:
        total = params.moe.in_torch()
        x = (total if x is None else total + x.float()).to(dtype)
    assert x is not None
    rows = fusion.epilogue.in_torch(x, params, out)
    if params.quant and fusion.quantiser != NO_QUANTISER:
        for name, result in zip(
            params.quant.outputs, params.quant.in_torch(rows.float()), strict=True
        ):
            getattr(out, name).copy_(result)
