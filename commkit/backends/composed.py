"""Every fusion for every provider: the source and the epilogue, around its plain collective.

On a GPU they are the kernels of the fused path with the protocol "none", so they give the same
bits. Torch does the work on the CPU, and for the shapes and dtypes that no kernel takes.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from commkit import numerics
from commkit.backends.windowed import why_no_kernels
from commkit.call import FLOATS, Call, FusedRunner, FusionSpec, Kind, QkNormRunner, Runner
from commkit.errors import UnsupportedError
from commkit.fusion import FusedOutput, FusionOp, FusionParams
from commkit.group.group import Group
from commkit.kernels import launcher, plans


def collectives_in(call: Call) -> list[Call]:
    """The plain calls that a fused one is built around."""
    if call.kind == Kind.QK_NORM:
        return [Call("all_reduce", Kind.REDUCE, torch.float32, call.rows, 2)]
    if call.fusion and call.fusion.sharded:
        return [call.plain(Kind.SCATTER), call.plain(Kind.GATHER)]
    return [call.plain(call.kind)]


def compose(call: Call, group: Group, bind: Callable[[Call], Runner]) -> Runner:
    collectives = [bind(plain) for plain in collectives_in(call)]
    if call.fusion is None:
        return _qk_norm(call, group, collectives[0])
    fusion, exchange = call.fusion, collectives[0]
    scattered = call.kind == Kind.SCATTER or fusion.sharded
    rows = call.counts[group.rank] if scattered else call.rows
    source = _stage(call, group, call.rows, FusionSpec(FusionOp.NONE, moe=fusion.moe))
    epilogue = _stage(
        call, group, rows, FusionSpec(fusion.op, None if fusion.sharded else fusion.quant)
    )
    quantiser = _stage(call, group, call.rows, FusionSpec(FusionOp.NONE, fusion.quant), "quantise")

    def new(count: int) -> Tensor:
        return torch.empty((count, call.columns), dtype=call.dtype, device=group.device)

    def run(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
        if params.moe:
            source(x, params, FusedOutput(reduced=(x := new(call.rows))))
            params = replace(params, moe=None)
        kept = out.gathered if call.kind == Kind.GATHER else out.reduced
        exchanged = new(rows) if kept is None or fusion.sharded else kept
        exchange(x, exchanged)
        if not fusion.sharded:
            return epilogue(exchanged, params, replace(out, reduced=None, gathered=None))
        own_norm, norm = new(rows), new(call.rows) if out.norm is None else out.norm
        epilogue(exchanged, replace(params, quant=None), FusedOutput(own_norm, out.residual))
        collectives[1](own_norm, norm)
        if kept is not None:
            collectives[1](exchanged, kept)
        return quantiser(norm, params, FusedOutput(quant=out.quant, scale=out.scale))

    return run


def _has_kernels(call: Call, group: Group) -> bool:
    return call.dtype in FLOATS and not why_no_kernels(group)


def _stage(
    call: Call, group: Group, rows: int, fusion: FusionSpec, epilogue: str | None = None
) -> FusedRunner:
    needed = fusion.op or fusion.moe or (fusion.quant and call.fusion and call.fusion.sharded)
    if not rows or not needed:
        return lambda x, params, out: None
    if _has_kernels(call, group):
        local = replace(call, kind=Kind.REDUCE, rows=rows, counts=(), fusion=fusion)
        with contextlib.suppress(UnsupportedError):
            return launcher.runner(
                plans.local_plan(local, launcher.hardware_of(group), epilogue), group
            )
    if fusion.moe:
        return _experts_in_torch
    return _norm_in_torch if fusion.op else _quantise_in_torch


def _experts_in_torch(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
    assert params.moe and out.reduced is not None
    out.reduced.copy_(numerics.combine_experts(params.moe, x))


def _norm_in_torch(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
    assert x is not None and params.norm_weight is not None
    width, bias = len(params.norm_weight), params.weight_bias
    if out.residual is not None:
        x = out.residual.copy_(numerics.add_residual(x, params.add_in, params.residual))
    if out.norm_2 is not None and params.norm_weight_2 is not None:
        kv = x[:, width : width + len(params.norm_weight_2)]
        out.norm_2.copy_(numerics.rms_norm(kv, params.norm_weight_2, params.eps_2, bias))
    norm = numerics.rms_norm(x[:, :width], params.norm_weight, params.eps, bias)
    if out.norm is not None:
        out.norm.copy_(norm)
    _quantise_in_torch(norm, params, out)


def _quantise_in_torch(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
    if params.quant and x is not None:
        results = numerics.quantise(x, params.quant)
        for target, result in zip((out.quant, out.scale), results, strict=True):
            if target is not None and result is not None:
                target.copy_(result)


def _qk_norm(call: Call, group: Group, all_reduce: Runner) -> QkNormRunner:
    def measure(q: Tensor, k: Tensor, _: Tensor, __: Tensor, eps: float, sums: Tensor) -> None:
        sums.copy_(torch.cat([numerics.sum_of_squares(q), numerics.sum_of_squares(k)], 1))

    def apply(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, sums: Tensor
    ) -> None:
        for x, weight, total in zip((q, k), (q_weight, k_weight), sums.split(1, 1), strict=True):
            x.copy_(
                numerics.scale_rows(x, total.double() / (len(weight) * group.size), weight, eps)
            )

    passes: list[Runner] = [measure, apply]
    if _has_kernels(call, group):
        with contextlib.suppress(UnsupportedError):
            both = plans.local_qk_plans(call, launcher.hardware_of(group))
            passes = [launcher.runner(plan, group) for plan in both]

    def run(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float) -> None:
        sums = q.new_empty((call.rows, 2), dtype=torch.float32)
        passes[0](q, k, q_weight, k_weight, eps, sums)
        all_reduce(sums, sums)
        passes[1](q, k, q_weight, k_weight, eps, sums)

    return run
