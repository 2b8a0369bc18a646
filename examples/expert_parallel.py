"""An MoE layer whose experts are split among the ranks, beside the same layer on one rank.

python examples/expert_parallel.py --ranks 3
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

import commkit
from commkit.testing import Ranks

HIDDEN, INNER, EXPERTS, TOP_K, MAX_TOKENS = 64, 128, 16, 4, 24


class Moe:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        def matrices(*shape: int) -> Tensor:
            return (torch.randn(shape) / shape[-2] ** 0.5).to(device, dtype)

        torch.manual_seed(0)
        self.router = matrices(HIDDEN, EXPERTS)
        self.up, self.down = matrices(EXPERTS, HIDDEN, INNER), matrices(EXPERTS, INNER, HIDDEN)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = (x @ self.router).float().topk(TOP_K)
        return ids, scores.softmax(-1)

    def dense(self, x: Tensor) -> Tensor:
        """Every expert on every token."""
        ids, weights = self.route(x)
        outputs = (silu(x @ self.up) @ self.down).transpose(0, 1)
        chosen = outputs.take_along_dim(ids[..., None], dim=1)
        return (weights[..., None] * chosen).sum(1).to(x.dtype)

    def sharded(self, x: Tensor) -> Tensor:
        """Nothing here is read on the host, so one CUDA graph serves every routing."""
        up, down = (
            each.tensor_split(dist.get_world_size())[dist.get_rank()]
            for each in (self.up, self.down)
        )
        got = commkit.moe_dispatch(
            x, *self.route(x), num_experts=EXPERTS, max_tokens=MAX_TOKENS, by_expert=True
        )
        inner = silu(grouped_mm(got.tensor, up, offs=got.offsets))
        return commkit.moe_combine(grouped_mm(inner, down, offs=got.offsets), got)


def compare() -> int:
    """Runs on every rank. Ranks have different numbers of tokens, and the first has none."""
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    layer = Moe(device, dtype)
    x = torch.randn(dist.get_rank() * 11 % MAX_TOKENS, HIDDEN).to(device, dtype)
    result = layer.sharded(x)  # which also prepares the capture
    if x.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = layer.sharded(x)
        x.normal_()
        graph.replay()
    rounding = 4 * torch.finfo(dtype).eps  # of results near 1, a few times over
    torch.testing.assert_close(result, layer.dense(x), rtol=rounding, atol=rounding)
    return len(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    with Ranks(parser.parse_args().ranks) as ranks:
        print(f"With {ranks.run(compare)} tokens on the ranks, the sharded layer equals the dense.")


if __name__ == "__main__":
    main()
