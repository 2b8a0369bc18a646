"""A decode step of Llama-3-8B's layers, with random weights, under three comm layers.

python benchmarks/decode.py
"""

import argparse
import copy
import functools
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from compare import shared_gpu_env
from comparison.libraries import flashinfer_workspace, nccl_group
from torch import Tensor
from torch.nn import functional

from commkit.cli.timing import time_in_turns
from commkit.cli.world import hardware
from commkit.testing import Ranks

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
from tp_llama import ShardedLlama

CONTEXT, ROUNDS = 128, 15


class WithNcclGather(ShardedLlama):
    """commkit's fusion in a graph that is otherwise the same as FlashInfer's."""

    def gather(self, logits: Tensor) -> Tensor:
        stacked = logits.new_empty((dist.get_world_size(), *logits.shape))
        dist.all_gather_into_tensor(stacked, logits, nccl_group())
        return stacked.transpose(0, 1).flatten(1)


class WithNccl(WithNcclGather):
    def reduce_and_norm(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        dist.all_reduce(x, group=nccl_group())
        residual = x + residual
        return functional.rms_norm(residual, weight.shape, weight, self.eps), residual


class WithFlashInfer(WithNcclGather):
    """FlashInfer has no gather, so the logits go through NCCL, as in vLLM."""

    one_shot = True

    def reduce_and_norm(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        from flashinfer import comm

        norm, summed = torch.empty_like(x), torch.empty_like(x)
        comm.allreduce_fusion(
            x.flatten(0, 1),
            flashinfer_workspace(x.dtype),
            comm.AllReduceFusionPattern.kARResidualRMSNorm,
            launch_with_pdl=True,
            residual_in=residual,
            residual_out=summed,
            norm_out=norm,
            rms_gamma=weight,
            rms_eps=self.eps,
            use_oneshot=self.one_shot or len(x) <= dist.get_world_size(),
            fp32_acc=True,
        )
        return norm, summed


class WithFlashInferTwoShot(WithFlashInfer):
    one_shot = False


class WithoutCommunication(ShardedLlama):
    """The floor. Its logits mean nothing."""

    def reduce_and_norm(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return x, residual

    def gather(self, logits: Tensor) -> Tensor:
        return logits


LAYERS = {
    "commkit": ShardedLlama,
    "commkit, logits by NCCL": WithNcclGather,
    "FlashInfer one-shot": WithFlashInfer,
    "FlashInfer two-shot": WithFlashInferTwoShot,
    "NCCL + norm": WithNccl,
    "no communication": WithoutCommunication,
}


@functools.cache
def random_llama(layers: int, vocabulary: int = 128256) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def beside_a_branch(step: Callable[[], object]) -> Callable[[], None]:
    """Under MPS, a graph that is a single chain runs its kernels slower, unless it has an NCCL
    call. An empty branch gives every layer the same footing."""
    side, unused = torch.cuda.Stream(), torch.empty(1, device="cuda")

    def branched() -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            unused.zero_()
        step()
        torch.cuda.current_stream().wait_stream(side)

    return branched


@torch.no_grad()
def steps_us(batch: int, layers: int, branch: bool) -> dict[str, list[float]]:
    """Each comm layer's time in each round. They take turns on the same weights."""
    whole = random_llama(layers)
    tokens = torch.arange(batch, device="cuda")[:, None]
    position = torch.zeros(1, dtype=torch.int64, device="cuda")
    expected = whole(tokens).logits[:, -1].float()
    sharded, steps = ShardedLlama(whole, "cuda", batch, CONTEXT), {}
    for name, layer in LAYERS.items():
        model = copy.copy(sharded)
        model.__class__ = layer
        step = functools.partial(model, tokens, position)
        has_logits = layer is not WithoutCommunication
        if has_logits and not (step() - expected).norm() < 0.05 * expected.norm():
            raise AssertionError(f"{name}'s logits differ from the unsharded model's")
        steps[name] = beside_a_branch(step) if branch else step
    return time_in_turns(steps, ROUNDS, calls=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    for size in args.ranks:
        with Ranks(size, device="cuda", env=shared_gpu_env(size)) as ranks:
            print(f"{args.layers} layers, {ranks.run(hardware)[0]}; microseconds a step")
            for branch, batch in itertools.product((True, False), (1, 32)):
                print(f"  batch {batch}, {'with' if branch else 'without'} a branch", flush=True)
                for name, times in ranks.run(steps_us, batch, args.layers, branch)[0].items():
                    low, median, high = statistics.quantiles(times)
                    print(f"    {name}: {median:.0f} (quartiles {low:.0f}, {high:.0f})")


if __name__ == "__main__":
    main()
