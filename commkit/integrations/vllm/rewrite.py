"""Turns each all-reduce of a graph, with the norm and the quantiser after it, into one node."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
import vllm.distributed.parallel_state  # registers the all-reduce
import vllm.ir.ops  # noqa: F401 (registers the norms)
from torch.fx import Graph, Node

from commkit.core import torch_private
from commkit.integrations.engine import can_fuse
from commkit.integrations.vllm import fused_op, patterns
from commkit.integrations.vllm.patterns import value

_ALL_REDUCE = torch.ops.vllm.all_reduce.default
_NORMS = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default


def _arguments(node: Node) -> dict[str, Any]:
    names, _ = torch_private.schema_of(node.target)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


class _Norm(NamedTuple):
    node: Node
    weight: Node
    residual: Node | None
    eps_and_bias: tuple[object, float]


def _norms_of(x: Node) -> Iterator[_Norm]:
    """Those that commkit can fuse."""
    for node in [user for user in patterns.users(x) if user.target in _NORMS]:
        given = _arguments(node)
        residual, weight = cast(Node | None, given.get("x_residual")), given["weight"]
        if not isinstance(weight, Node) or given.get("variance_size"):
            continue
        weight, bias = patterns.weight_and_bias(weight)
        if residual is not None and patterns.origin(residual) is x:
            residual = cast(Node, given["x"])  # `x` is the second addend
        if can_fuse(value(x), value(weight), None if residual is None else value(residual)):
            yield _Norm(node, weight, residual, (given["epsilon"], bias))


def _forms(total: Node) -> Iterator[tuple[_Norm, Node | None]]:
    """Each norm to fuse, and the inner weight if it is the second of Gemma's sandwich."""
    for first in _norms_of(total):
        for second in _norms_of(first.node) if first.residual is None else ():
            if second.residual is not None and second.eps_and_bias == first.eps_and_bias:
                yield second, first.weight
        yield first, None


def _fuse(graph: Graph, total: Node, found: _Norm, inner_weight: Node | None) -> bool:
    (x, group), (norm, weight, residual, _) = _arguments(total).values(), found

    # Without a residual, the new one is the sum.
    replaced = {"norm": norm, "residual": total}
    if residual is not None:
        results = patterns.items(norm)
        replaced = {name: results[i] for i, name in enumerate(("norm", "residual")) if i in results}
        replaced["reduced"] = total
    quant = patterns.quantiser_after(replaced["norm"]) if "norm" in replaced else None
    inputs = x, residual, weight, inner_weight, quant.scale if quant else None
    first_use = min(total.users)
    if any(isinstance(each, Node) and each >= first_use for each in inputs):
        return False
    replaced |= quant.outputs if quant else {}
    numbers = *found.eps_and_bias, quant.spec if quant else "none"

    def add_node(names: list[str]) -> Node:
        arguments: Any = (*inputs, *numbers, " ".join(names), group)
        node = graph.call_function(fused_op.OP, arguments)
        with value(total).fake_mode:  # type: ignore[attr-defined]
            node.meta["val"] = fused_op.OP(*torch.fx.map_arg(arguments, value))
        return node

    def move_users(node: Node, targets: dict[str, Node]) -> dict[str, Node]:
        taken = {}
        for index, (name, old) in enumerate(targets.items()):
            taken[name] = new = graph.call_function(operator.getitem, (node, index))
            new.meta["val"] = node.meta["val"][index]
            old.replace_all_uses_with(new)
        return taken

    # A first node has all outputs, to show which of them anything still reads.
    with graph.inserting_before(first_use):
        taken = move_users(draft := add_node(list(replaced)), replaced)
    graph.eliminate_dead_code()
    if used := {name: node for name, node in taken.items() if node.users}:
        with graph.inserting_before(draft):
            move_users(add_node(list(used)), used)
    graph.eliminate_dead_code()
    return True


def _sums(graph: Graph) -> list[Node]:
    """The all-reduces of the groups whose norms commkit fuses."""
    found = graph.find_nodes(op="call_function", target=_ALL_REDUCE)
    return [node for node in found if _arguments(node)["group_name"] in fused_op.groups]


def count_sums(graph: Graph) -> int:
    return len(_sums(graph))


def fuse_all(graph: Graph) -> int:
    """Returns how many all-reduces it has fused."""
    return sum(any(_fuse(graph, total, *form) for form in _forms(total)) for total in _sums(graph))
