"""The ops as torch.compile sees them. Routing happens inside, when the graph runs.

They are ordered effects: Inductor would drop an op whose result has no rows, and that rank would
skip its part. Rank and size are arguments, so that ranks never share a cached graph.
"""

import operator
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.distributed import ProcessGroup

from commkit.api import eager
from commkit.api.describe import check_output, describe
from commkit.api.describe_fused import (
    allocate,
    check_fusion,
    check_rank,
    describe_fused,
    describe_qk_norm,
    fusion_number,
)
from commkit.fusion import (
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    FusedOutput,
    FusionParams,
    MoeFinalize,
    MoeReduce,
    ScaleLayout,
)
from commkit.group.membership import GroupLike, identify
from commkit.selection.router import BackendLike

_OUTPUTS = tuple(field.name for field in fields(FusedOutput))
_objects: list[object] = []  # process groups and providers, which a graph can hold only by number


def forget_objects() -> None:
    """No compiled graph may run afterwards."""
    _objects[:] = [None] * len(_objects)


def _constant(function: Any) -> Any:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


@_constant
def _number(value: object, identity: int) -> str:
    """Asking for `identity` makes Dynamo guard on the object."""
    value = getattr(value, "real_obj", value)  # newer releases pass a stand-in
    if not any(value is known for known in _objects):
        _objects.append(value)
    return f"#{next(i for i, known in enumerate(_objects) if known is value)}"


@_constant
def _place(name: str | None, *ranks: int) -> tuple[str, int, int]:
    member = identify(_group(name) if name else None if name is None else ranks)
    return name or ",".join(map(str, member.ranks)), member.rank, len(member.ranks)


@_constant
def _dynamo_guards_groups() -> bool:
    """Older releases guard on a ProcessGroup unasked, and cannot trace its id()."""
    from torch._dynamo.variables import distributed

    return hasattr(distributed, "ProcessGroupVariable")


def place(group: GroupLike) -> Any:
    """The group's name in a graph, this rank within it, and its size."""
    if isinstance(group, tuple | list | range):
        return _place("", *[operator.index(rank) for rank in group])
    if group is None:
        return _place(None)
    guarded = isinstance(group, ProcessGroup) and _dynamo_guards_groups()
    return _place(_number(group, 0 if guarded else id(group)))


def rank_and_size(group: GroupLike) -> tuple[int, int]:
    _, rank, size = place(group)
    return rank, size


def _backend_name(backend: BackendLike) -> Any:
    return (
        backend or "auto"
        if backend is None or isinstance(backend, str)
        else _number(backend, id(backend))
    )


def _group(name: str) -> Any:
    return _objects[int(name[1:])] if name[0] == "#" else tuple(map(int, name.split(",")))


def _backend(name: str) -> Any:
    return _objects[int(name[1:])] if name[0] == "#" else name


def collective(
    op: str, x: Tensor, group: GroupLike, backend: BackendLike, detail: Any, out: Tensor | None
) -> Tensor:
    where = place(group)
    reduce_op, dim = detail if op == "all_reduce" else "SUM", detail if op == "all_gather" else 0
    counts = list(detail) if op.startswith("token_") else []
    result: Tensor = torch.ops.commkit.collective(
        x, op, *where, _backend_name(backend), reduce_op, dim, counts
    )
    if out is None:
        return result
    return check_output(op, out, result.shape, x, where[2]).copy_(result.view(out.shape))


def _detail(op: str, reduce_op: str, dim: int, counts: list[int]) -> Any:
    return reduce_op if op == "all_reduce" else tuple(counts) if op.startswith("token_") else dim


def _run_collective(
    x: Tensor, op: str, group: str, rank: int, size: int, backend: str, *rest: Any
) -> Tensor:
    return eager.collective(op, x, _group(group), _backend(backend), _detail(op, *rest), None)


def _fake_collective(
    x: Tensor, op: str, group: str, rank: int, size: int, backend: str, *rest: Any
) -> Tensor:
    return x.new_empty(describe(op, tuple(x.shape), x.dtype, _detail(op, *rest), rank, size)[1])


def fused(
    op: str, x: Tensor | None, rank: int, group: GroupLike, backend: BackendLike, p: FusionParams
) -> FusedOutput:
    check_rank(rank, rank_and_size(group)[0])
    check_fusion(op, p)
    quant, moe, fusion_op = p.quant, p.moe, fusion_number(p)
    scale: float | Tensor = 1.0
    quantiser, options = "", [0, 0, 0]
    if isinstance(quant, FP8Static):
        quantiser, scale = "static", quant.scale
    elif isinstance(quant, NVFP4):
        quantiser, scale, options = "nvfp4", quant.global_scale, [int(quant.layout), 0, 0]
    elif isinstance(quant, FP8PerGroup):
        quantiser = "group"
        options = [quant.group_size, int(quant.power_of_two), int(quant.column_major)]
    elif isinstance(quant, FP8PerToken):
        quantiser = "token"
    elif quant is not None:
        raise TypeError("quant must be FP8Static, FP8PerToken, FP8PerGroup or NVFP4")
    experts: tuple[Tensor | None, ...] = (None, None, None)
    if isinstance(moe, MoeReduce):
        experts = (moe.expert_outputs, moe.scales, None)
    elif moe is not None:
        experts = (moe.expert_rows, moe.weights, moe.indices)

    results = torch.ops.commkit.fused(
        *(x, op, *place(group), _backend_name(backend)),
        *(p.residual, p.add_in, p.norm_weight, p.norm_weight_2, *experts),
        *((scale, 1.0) if isinstance(scale, Tensor) else (None, scale)),
        moe.routed_scale if isinstance(moe, MoeFinalize) else 1.0,
        *(p.eps, p.eps_2, p.weight_bias, fusion_op, p.total_num_tokens, quantiser, options),
        *(p.residual_reduce_scattered, p.keep_norm, p.keep_reduced),
    )
    normed, dual = fusion_op != 0, fusion_op != 0 and op == "fused_all_gather"
    present = {
        "norm": normed and (p.keep_norm or quant is None),
        "residual": normed and not dual,
        "reduced": p.keep_reduced or not normed,
        "quant": quant is not None,
        "scale": quantiser not in ("", "static"),
        "gathered": dual,
        "norm_2": dual,
    }
    return FusedOutput(**dict(zip([name for name in _OUTPUTS if present[name]], results)))  # noqa: B905


_FUSION_SCHEMA = (
    "Tensor? residual, Tensor? add_in, Tensor? norm_weight, Tensor? norm_weight_2, "
    "Tensor? experts, Tensor? expert_weights, Tensor? expert_indices, Tensor? scale_tensor, "
    "float scale, float routed_scale, float eps, float eps_2, float weight_bias, int fusion_op, "
    "SymInt total_num_tokens, str quantiser, int[] options, bool residual_reduce_scattered, "
    "bool keep_norm, bool keep_reduced"
)
_FUSION_NAMES = [argument.split()[1] for argument in _FUSION_SCHEMA.split(", ")]


def _params(values: tuple[Any, ...]) -> FusionParams:
    given = dict(zip(_FUSION_NAMES, values, strict=True))
    params = FusionParams(
        **{f.name: given[f.name] for f in fields(FusionParams) if f.name in given}
    )
    scale = given["scale"] if given["scale_tensor"] is None else given["scale_tensor"]
    first, *flags = given["options"]
    params.quant = {
        "": lambda: None,
        "static": lambda: FP8Static(scale),
        "token": FP8PerToken,
        "group": lambda: FP8PerGroup(first, *map(bool, flags)),
        "nvfp4": lambda: NVFP4(scale, ScaleLayout(first)),
    }[given["quantiser"]]()  # type: ignore[operator]
    experts, weights, indices = (given[n] for n in ("experts", "expert_weights", "expert_indices"))
    if indices is not None:
        params.moe = MoeFinalize(experts, indices, weights, given["routed_scale"])
    elif experts is not None:
        params.moe = MoeReduce(experts, weights)
    return params


def _present(out: FusedOutput) -> list[Tensor]:
    return [tensor for tensor in vars(out).values() if tensor is not None]


def _run_fused(
    x: Tensor | None, op: str, group: str, rank: int, size: int, backend: str, *rest: Any
) -> list[Tensor]:
    return _present(eager.fused(op, x, rank, _group(group), _backend(backend), _params(rest)))


def _fake_fused(
    x: Tensor | None, op: str, group: str, rank: int, size: int, backend: str, *rest: Any
) -> list[Tensor]:
    params = _params(rest)
    return _present(allocate(describe_fused(op, x, params, rank, size), params))


def qk_norm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    group: GroupLike,
    eps: float,
    backend: BackendLike,
) -> None:
    """An op with an effect may not write to its inputs, so this one returns copies."""
    where = (*place(group), _backend_name(backend))
    normed_q, normed_k = torch.ops.commkit.qk_norm(q, k, q_weight, k_weight, eps, *where)
    q.copy_(normed_q)
    k.copy_(normed_k)


def _fake_qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, *where: Any
) -> tuple[Tensor, Tensor]:
    describe_qk_norm(q, k, q_weight, k_weight, eps, where[2])
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _run_qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, *where: Any
) -> tuple[Tensor, Tensor]:
    q, k = q.new_empty(q.shape).copy_(q), k.new_empty(k.shape).copy_(k)
    eager.qk_norm(q, k, q_weight, k_weight, _group(where[0]), eps, _backend(where[3]))
    return q, k


_library = torch.library.Library("commkit", "DEF")
_WHERE = "str group, int rank, int size, str backend"


def _register(name: str, schema: str, run: Any, fake: Any) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"commkit::{name}", fake, lib=_library)
    torch.library._register_effectful_op(f"commkit::{name}", EffectType.ORDERED, lib=_library)


_register(
    "collective",
    f"(Tensor x, str op, {_WHERE}, str reduce_op, int dim, SymInt[] counts) -> Tensor",
    _run_collective,
    _fake_collective,
)
_register(
    "fused", f"(Tensor? x, str op, {_WHERE}, {_FUSION_SCHEMA}) -> Tensor[]", _run_fused, _fake_fused
)
_register(
    "qk_norm",
    f"(Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, float eps, {_WHERE})"
    " -> (Tensor, Tensor)",
    _run_qk_norm,
    _fake_qk_norm,
)
