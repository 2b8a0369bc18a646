"""What `start` and the int8 wire gain through host memory, on two ranks.

python benchmarks/overlap.py
"""

from functools import partial

import torch
from overheads import host_us
from torch import Tensor
from torch.nn.functional import silu

import commkit
from commkit.cli.timing import time_graph, time_in_turns
from commkit.cli.world import hardware
from commkit.testing import Ranks

RANKS, TOKENS = 2, 4096
HIDDEN, INNER, QKV = 4096, 14336, 6144  # of Llama-3-8B


def new(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") / shape[0] ** 0.5


class Layer:
    """One rank's work between two attentions."""

    def __init__(self) -> None:
        self.out, self.qkv = new(HIDDEN // RANKS, HIDDEN), new(HIDDEN, QKV // RANKS)
        self.gate_up, self.down = new(HIDDEN, 2 * INNER // RANKS), new(INNER // RANKS, HIDDEN)
        self.heads, self.residual = new(TOKENS, HIDDEN // RANKS), new(TOKENS, HIDDEN)
        self.weight = self.residual[0].clone()

    def mlp(self, x: Tensor) -> Tensor:
        gate, up = (x @ self.gate_up).chunk(2, -1)
        return (silu(gate) * up) @ self.down

    def plain(self, wire: str) -> object:
        norm = partial(commkit.all_reduce_rms_norm, norm_weight=self.weight, wire=wire)
        first = norm(self.heads @ self.out, residual=self.residual)
        return norm(self.mlp(first.norm), residual=first.residual).norm @ self.qkv

    def in_parts(self, wire: str, parts: int) -> object:
        def begin(x: Tensor, residual: Tensor) -> commkit.Pending[commkit.NormOutput]:
            return commkit.start(commkit.all_reduce_rms_norm, x, self.weight, residual, wire=wire)

        pairs = zip(self.heads.chunk(parts), self.residual.chunk(parts), strict=True)
        first = [begin(heads @ self.out, residual) for heads, residual in pairs]
        second = [
            begin(self.mlp(out.norm), out.residual) for out in map(commkit.Pending.wait, first)
        ]
        return [pending.wait().norm @ self.qkv for pending in second]


def measure() -> list[str]:
    layer, lines = Layer(), [f"{hardware()}, through host memory"]
    for wire in ("full", "int8"):
        ways = {"plain": partial(layer.plain, wire)}
        ways |= {f"{parts} parts": partial(layer.in_parts, wire, parts) for parts in (2, 4)}
        times = time_in_turns(ways, rounds=1, calls=4)
        shown = ", ".join(f"{name} {us:.0f} us" for name, (us,) in times.items())
        lines.append(f"a layer of {TOKENS} tokens, {wire} wire: {shown}")
    for tokens in (128, 512, 2048):
        total = partial(commkit.all_reduce, new(tokens, 7168))
        full, int8 = (time_graph(partial(total, wire=wire)).us for wire in ("full", "int8"))
        lines.append(f"all-reduce of {tokens} tokens: {full:.0f} us full, {int8:.0f} us int8")
    x = new(1, 7168)
    neg, plain = host_us(partial(torch.neg, x), partial(commkit.all_reduce, x))
    (started,) = host_us(lambda: commkit.start(commkit.all_reduce, x).wait())
    lines.append(
        f"host time: torch.neg {neg:.1f} us, a sum {plain:.1f} us, started {started:.1f} us"
    )
    return lines


if __name__ == "__main__":
    with Ranks(RANKS, device="cuda", env={"NCCL_P2P_DISABLE": "1"}) as ranks:
        print("\n".join(ranks.run(measure)[0]))
