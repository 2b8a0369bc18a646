"""What an all-reduce, its norm and their quantiser look like in vLLM's graphs."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from commkit.core.shapes import round_up
from commkit.integrations.vllm.fused_op import COLUMNS, PADDED_COLUMNS, ROWS

aten, _CONVERT = torch.ops.aten, torch.ops.prims.convert_element_type.default
_VIEWS = (aten.view.default, aten.reshape.default, aten.unsqueeze.default, aten.expand.default)
_E4M3, _E4M3_MAX = torch.float8_e4m3fn, 448.0


class Quant(NamedTuple):
    spec: str  # as fused_op takes it
    outputs: dict[str, Node]
    scale: Node | None = None


def value(node: Node) -> Tensor:
    return node.meta["val"]


def argument(node: Node, place: int = 0) -> Any:
    return node.args[place]


def same(a: Sequence[int], b: Sequence[int]) -> bool:
    return statically_known_true(sym_eq(tuple(a), tuple(b)))


def _is_alias(node: Node) -> bool:
    return node.target in _VIEWS and same(value(node).shape, value(argument(node)).shape)


def origin(node: Node) -> Node:
    """Past views that change nothing."""
    return origin(argument(node)) if _is_alias(node) else node


def users(node: Node) -> Iterator[Node]:
    """Past such views too."""
    for user in list(node.users):
        yield from users(user) if _is_alias(user) else [user]


def items(node: Node) -> dict[int, Node]:
    return {argument(user, 1): user for user in node.users if user.target is operator.getitem}


def _then(node: Node | None, *steps: tuple[object, ...]) -> Node | None:
    """The end of a chain of users, each given by its target and the arguments after the first."""
    for target, *arguments in steps:
        found = (u for u in users(node) if u.target == target) if node else iter(())
        node = next((u for u in found if list(u.args[1 : 1 + len(arguments)]) == arguments), None)
    return node


def weight_and_bias(weight: Node) -> tuple[Node, float]:
    """Gemma's norm is given `weight.float() + 1`."""
    if weight.target == aten.add.Tensor and weight.args[1:] == (1.0,) and not weight.kwargs:
        widened = argument(weight)
        return argument(widened) if widened.target == _CONVERT else widened, 1.0
    return weight, 0.0


def _one_element(scale: Node) -> Node | None:
    if not statically_known_true(value(scale).numel() == 1):
        return None
    return _one_element(argument(scale)) if scale.target in _VIEWS else scale


def _as_torch_ops(norm: Node) -> Quant | None:
    """`(norm.float() * scale.reciprocal()).clamp(-448, 448).to(e4m3)`."""
    product = _then(norm, (_CONVERT, torch.float32), (aten.mul.Tensor,))
    clamps = (aten.clamp_min.default, -_E4M3_MAX), (aten.clamp_max.default, _E4M3_MAX)
    quant = _then(product, *clamps, (_CONVERT, _E4M3))
    inverse = product.args[1] if product else None
    if not (quant and isinstance(inverse, Node) and inverse.target == aten.reciprocal.default):
        return None
    scale = origin(argument(inverse))
    amax = _then(norm, (aten.abs.default,), (aten.amax.default, [-1]), (aten.unsqueeze.default, -1))
    steps = (_CONVERT, torch.float32), (aten.div.Tensor, _E4M3_MAX)
    if scale is _then(amax, *steps, (aten.clamp_min.default, 1 / (_E4M3_MAX * 512))):
        return Quant("token", {"quant": quant, "scale": scale}) if value(norm).dim() == 2 else None
    given = _one_element(scale)
    return Quant("static", {"quant": quant}, given) if given else None


def _as_nvfp4(given: dict[str, Any], outputs: dict[str, Node]) -> Quant | None:
    """With swizzled scales, and no columns padded."""
    x, scales = value(given["input"]), value(given["output_scale"])
    if x.dim() != 2 or not given["is_sf_swizzled_layout"] or scales.dtype != torch.int32:
        return None
    rows, hidden = x.shape
    is_plain = same(value(given["output"]).shape, (rows, hidden // 2))
    has_whole_tiles = same(scales.shape, ((rows + 127) // 128 * 128, (hidden + 63) // 64))
    global_scale = _one_element(given["input_scale"])
    return (
        Quant("nvfp4", outputs, global_scale)
        if is_plain and has_whole_tiles and global_scale
        else None
    )


def _as_kernel(call: Node) -> Quant | None:
    """One of vLLM's own, which returns the tensors that it writes from index 1 on."""
    name, results = str(call.args[0]), items(call)
    given: dict[str, Any] = call.kwargs
    outputs = {field: results[i] for i, field in ((1, "quant"), (2, "scale")) if i in results}
    if name == "_C.scaled_fp4_quant.out":
        return _as_nvfp4(given, outputs)
    if "quant" not in outputs or value(outputs["quant"]).dtype != _E4M3:
        return None
    if not same(value(outputs["quant"]).shape, value(given["input"]).shape):
        return None  # its rows are padded
    if name == "_C.static_scaled_fp8_quant.default" and (scale := _one_element(given["scale"])):
        return Quant("static", outputs, scale)
    if name == "_C.dynamic_per_token_scaled_fp8_quant.default" and given["scale_ub"] is None:
        return Quant("token", outputs)
    if name == "_C.per_token_group_fp8_quant.default" and given["eps"] == 1e-10:
        scales = value(given["output_s"])
        rows, groups = scales.shape[0], scales.shape[-1]
        strides = {ROWS: (groups, 1), PADDED_COLUMNS: (1, round_up(rows, 4)), COLUMNS: (1, rows)}
        for layout, expected in strides.items():
            if same(scales.stride(), expected) and given["fp8_max"] == _E4M3_MAX:
                return Quant(
                    f"group {given['group_size']} {given['scale_ue8m0']} {layout}", outputs
                )
    return None


def quantiser_after(norm: Node) -> Quant | None:
    calls = (u for u in users(norm) if u.target is torch.ops.higher_order.auto_functionalized)
    found = (_as_kernel(u) for u in calls if origin(cast(Node, u.kwargs.get("input", u))) is norm)
    return next(filter(None, found), None) or _as_torch_ops(norm)
