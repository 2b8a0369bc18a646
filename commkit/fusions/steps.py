"""A fusion as separate steps: the source, any provider's plain collective, and the epilogue.

On a GPU the steps are the kernels of the fused path without an exchange, so they give the same
bits. Torch does the work on the CPU, and for the shapes and dtypes that no kernel takes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from commkit.core.call import NO_QUANTISER, NO_SOURCE, Call, Fusion, Runner
from commkit.core.op import Site
from commkit.core.shapes import Shape
from commkit.fusions.epilogues import EPILOGUES, QUANTISE, STORE
from commkit.fusions.operands import (
    FusedInputs,
    as_arguments,
    flat_outs,
    named_operands,
    own_add_in,
)
from commkit.fusions.params import FusedOutput

Step = Callable[[FusedInputs, FusedOutput], object]


def in_steps(
    call: Call, rows_by_rank: Shape, site: Site, exchange: Runner, gather: Runner | None = None
) -> Runner:
    """`exchange` leaves each rank its `rows_by_rank`. A sharded fusion then gathers their norms."""
    assert call.fusion
    fusion, rows = call.fusion, rows_by_rank[site.rank]
    before_gather = NO_QUANTISER if gather else fusion.quantiser
    after_gather = fusion.quantiser if gather else NO_QUANTISER
    source = local_step(call, site, call.rows, Fusion(fusion.source, STORE.name, NO_QUANTISER))
    epilogue = local_step(call, site, rows, Fusion(NO_SOURCE, fusion.epilogue, before_gather))
    quantiser = local_step(call, site, call.rows, Fusion(NO_SOURCE, QUANTISE.name, after_gather))

    def new(count: int) -> Tensor:
        return torch.empty((count, call.columns), dtype=call.dtype, device=site.device)

    def run(*operands: Tensor | None) -> None:
        inputs, out = named_operands(operands)
        x = inputs.tensor
        if fusion.source != NO_SOURCE:
            x = new(call.rows)
            source(inputs, FusedOutput(reduced=x))
        kept = out.reduced if out.gathered is None else out.gathered
        exchanged = new(rows) if kept is None or gather else kept
        exchange(x, exchanged)
        inputs = inputs._replace(
            tensor=exchanged, add_in=own_add_in(call, site.rank, inputs.add_in)
        )
        if not gather:
            out.reduced = out.gathered = None
            epilogue(inputs, out)
            return
        own_norm = new(rows)
        norm = new(call.rows) if out.norm is None else out.norm
        epilogue(inputs, FusedOutput(norm=own_norm, residual=out.residual))
        gather(own_norm, norm)
        if kept is not None:
            gather(exchanged, kept)
        quantiser(inputs._replace(tensor=norm), FusedOutput(quant=out.quant, scale=out.scale))

    return run


def local_step(call: Call, site: Site, rows: int, fusion: Fusion) -> Step:
    """Runs `fusion` on `rows` rows of this rank, and exchanges nothing."""
    only_copies = (
        fusion.source == NO_SOURCE
        and fusion.epilogue in (STORE.name, QUANTISE.name)
        and fusion.quantiser == NO_QUANTISER
    )
    if not rows or only_copies:
        return lambda inputs, out: None
    own = call.own._replace(early_signal=None)
    local = call._replace(op="fused_all_reduce", rows=rows, counts=(), fusion=fusion, own=own)
    run = site.local_kernel(local) or partial(_in_torch, local)
    return lambda inputs, out: run(*inputs, *flat_outs(out))


def _in_torch(call: Call, *operands: Tensor | None) -> None:
    assert call.fusion
    x, params, out = as_arguments(call, operands)
    if params.moe and call.fusion.source != NO_SOURCE:
        total = params.moe.in_torch()
        x = (total if x is None else total + x.float()).to(call.dtype)
    assert x is not None
    rows = EPILOGUES[call.fusion.epilogue].in_torch(x, params, out)
    if params.quant and call.fusion.quantiser != NO_QUANTISER:
        results = params.quant.in_torch(rows.float())
        for name, result in zip(params.quant.outputs, results, strict=True):
            target = getattr(out, name)
            target.copy_(result.view(target.shape))
