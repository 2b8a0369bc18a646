"""The ops of expert parallelism."""

from collections.abc import Sequence

import torch
from torch import Tensor

from commkit.core.experts import Dispatched
from commkit.fusions.quantisers import Quantiser
from commkit.reference.collectives import all_reduce
from commkit.reference.quantisers import quantise


def _holders(ids: Tensor, num_experts: int, ranks: int) -> tuple[Tensor, Tensor]:
    """Whether each token goes to each rank, and whether it has an id that is no expert's."""
    held = torch.arange(num_experts, device=ids.device).tensor_split(ranks)
    is_bad = ~(torch.isin(ids, torch.cat(held)) | (ids == -1)).all(1)
    return torch.stack([torch.isin(ids, own).any(1) & ~is_bad for own in held], 1), is_bad


def moe_dispatch(
    inputs: Sequence[Tensor],
    expert_ids: Sequence[Tensor],
    weights: Sequence[Tensor] | None = None,
    *,
    num_experts: int,
    max_tokens: int,
    scales: Sequence[Tensor] | None = None,
    quant: Quantiser | None = None,
    by_expert: bool = False,
) -> list[Dispatched]:
    """What is unspecified is zero."""
    ranks, ids = len(inputs), [each.int() for each in expert_ids]
    routes = [_holders(each, num_experts, ranks) for each in expert_ids]
    if quant:
        pairs = [_quantised(x, quant) for x in inputs]
        inputs, scales = [x for x, _ in pairs], [s for _, s in pairs if s is not None]

    def delivered(rank: int, tensors: Sequence[Tensor], rest: int = 0) -> Tensor:
        rows = tensors[0].new_full((ranks, max_tokens, tensors[0].shape[1]), rest)
        for sender, (goes, _) in enumerate(routes):
            for token in goes[:, rank].nonzero()[:, 0].tolist():
                rows[sender, token] = tensors[sender][token]
        return rows.flatten(0, 1)

    def on_rank(rank: int) -> Dispatched:
        (goes, is_bad), own_ids = routes[rank], delivered(rank, ids, -1)
        return Dispatched(
            delivered(rank, inputs),
            own_ids,
            delivered(rank, weights) if weights else None,
            delivered(rank, scales) if scales else None,
            _received=(own_ids != -1).any(1).view(ranks, max_tokens).T.byte(),
            _sent=goes.byte() + 2 * is_bad.byte().unsqueeze(1),
        )

    results = [on_rank(rank) for rank in range(ranks)]
    if not by_expert:
        return results
    held = torch.arange(num_experts, device="cpu").tensor_split(ranks)
    return [_by_expert(plain, own.tolist()) for plain, own in zip(results, held, strict=True)]


def _quantised(x: Tensor, quant: Quantiser) -> tuple[Tensor, Tensor | None]:
    """With a row of scales for each token. One more row keeps their shape where there is none."""
    rows, scales = quantise(torch.cat([x, x.new_ones((1, x.shape[1]))]), quant)
    return rows[:-1], None if scales is None else scales.reshape(len(rows), -1)[:-1]


def _by_expert(plain: Dispatched, experts: list[int]) -> Dispatched:
    ids, (tokens, top_k) = plain.expert_ids.tolist(), plain.expert_ids.shape
    pairs = [(e, token) for e in experts for token in range(tokens) if e in ids[token]]
    rows = tokens * min(top_k, len(experts))
    ones = torch.ones(tokens, top_k, dtype=torch.float32, device="cpu")
    given = ones if plain.weights is None else plain.weights.cpu()
    weights, places = ones.new_zeros(rows, 1), [list[int]() for _ in ids]
    for row, (expert, token) in enumerate(pairs):
        places[token].append(row)
        for k in range(top_k):
            if ids[token][k] == expert:
                weights[row] += given[token, k]

    def table(values: list[int], *shape: int) -> Tensor:
        return plain.expert_ids.new_tensor(values).view(shape)

    def spread(x: Tensor) -> Tensor:
        unused = x.new_zeros((rows - len(pairs), x.shape[1]))
        return torch.cat([*(x[token : token + 1] for _, token in pairs), unused])

    padded = [place for own in places for place in own + [-1] * (top_k - len(own))]
    return Dispatched(
        spread(plain.tensor),
        table([e for e, _ in pairs] + [-1] * (rows - len(pairs)), rows, 1),
        weights.to(plain.tensor.device),
        None if plain.scale is None else spread(plain.scale),
        table([sum(e <= last for e, _ in pairs) for last in experts], len(experts)),
        _received=plain._received,
        _sent=plain._sent,
        _places=table(padded, tokens, top_k),
    )


def _weighted(x: Tensor, dispatched: Dispatched) -> Tensor:
    assert dispatched.weights is not None and dispatched._places is not None
    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.new_zeros((len(dispatched._places), x.shape[1]), dtype=wide)
    for token, places in enumerate(dispatched._places.tolist()):
        for row in places:
            if row >= 0:
                total[token] += dispatched.weights[row].to(wide) * x[row].to(wide)
    return total.to(x.dtype)


def moe_combine(
    expert_outputs: Sequence[Tensor],
    expert_ids: Sequence[Tensor],
    *,
    num_experts: int,
    by_expert: Sequence[Dispatched] = (),
) -> list[Tensor]:
    """`expert_ids` are those that each rank gave to `moe_dispatch`.

    `by_expert` is what that returned, if it was asked for rows by expert.
    """
    if by_expert:
        expert_outputs = list(map(_weighted, expert_outputs, by_expert))
    ranks, results = len(expert_outputs), []
    for rank, ids in enumerate(expert_ids):
        goes, is_bad = _holders(ids, num_experts, ranks)
        rows = [x.tensor_split(ranks)[rank][: len(ids)] for x in expert_outputs]
        total = all_reduce([torch.where(goes[:, [r]], x, 0) for r, x in enumerate(rows)])
        results.append(torch.where(is_bad.unsqueeze(1), torch.nan, total))
    return results
