"""An MoE layer whose experts are split among the ranks, beside the same layer on one rank.

python examples/expert_parallel.py --ranks 3
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import commkit
from commkit.testing import Ranks

HIDDEN, INNER, EXPERTS, TOP_K, MAX_TOKENS = 64, 128, 16, 4, 24


class Moe:
    def __init__(self, device: str) -> None:
        torch.manual_seed(0)
        self.router = torch.randn(HIDDEN, EXPERTS).to(device) / HIDDEN**0.5
        self.up = torch.randn(EXPERTS, HIDDEN, INNER).to(device) / HIDDEN**0.5
        self.down = torch.randn(EXPERTS, INNER, HIDDEN).to(device) / INNER**0.5

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = (x @ self.router).topk(TOP_K)
        return ids, scores.softmax(-1)

    def apply(self, experts: list[int], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum over these experts. A row whose ids are -1 is never read."""
        total = torch.zeros_like(x)
        for expert in experts:
            rows, k = (ids == expert).nonzero(as_tuple=True)
            y = functional.silu(x[rows] @ self.up[expert]) @ self.down[expert]
            total[rows] += weights[rows, k, None] * y
        return total

    def whole(self, x: Tensor) -> Tensor:
        return self.apply(list(range(EXPERTS)), x, *self.route(x))

    def sharded(self, x: Tensor) -> Tensor:
        own = torch.arange(EXPERTS).tensor_split(dist.get_world_size())[dist.get_rank()].tolist()
        got = commkit.moe_dispatch(x, *self.route(x), num_experts=EXPERTS, max_tokens=MAX_TOKENS)
        return commkit.moe_combine(self.apply(own, got.tensor, got.expert_ids, got.weights), got)


def compare() -> int:
    """Runs on every rank. Ranks have different numbers of tokens, and the first has none."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = Moe(device)
    x = torch.randn(dist.get_rank() * 11 % MAX_TOKENS, HIDDEN).to(device)
    torch.testing.assert_close(layer.sharded(x), layer.whole(x))
    return len(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    with Ranks(parser.parse_args().ranks) as ranks:
        print(f"With {ranks.run(compare)} tokens on the ranks, the sharded layer equals the whole.")


if __name__ == "__main__":
    main()
