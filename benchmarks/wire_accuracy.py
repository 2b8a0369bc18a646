"""What the int8 wire does to a pretrained model's predictions, on the CPU.

python benchmarks/wire_accuracy.py TEXT_FILE

One process stands for W ranks: each row-parallel matmul is cut into W partial sums, which
`commkit.reference` adds. Every provider gives those very bits.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from commkit import reference


def split_matmul(weight: Tensor, ranks: int, wire: str, x: Tensor) -> Tensor:
    """Ranks send bf16, as a served model does."""
    pairs = zip(x.tensor_split(ranks, -1), weight.tensor_split(ranks, 1), strict=True)
    return reference.all_reduce([(a @ b.T).bfloat16() for a, b in pairs], wire=wire).float()


def log_probabilities(model: Any, tokens: Tensor, ranks: int, wire: str) -> Tensor:
    for layer in model.model.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
            linear.forward = partial(split_matmul, linear.weight, ranks, wire)
    return model(tokens[None, :-1]).logits[0].log_softmax(-1)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contexts", nargs="+", type=int, default=[512, 4096])
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    text = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8"))["input_ids"]
    if len(text) <= max(args.contexts):
        parser.error(f"the text has only {len(text)} tokens")

    print("| Context | W | Wire | Perplexity | KL from one rank | Same top token |")
    print("| --: | --: | --- | --: | --: | --: |")
    for context in args.contexts:
        tokens = torch.tensor(text[: context + 1])
        alone = log_probabilities(model, tokens, 1, "full")
        for ranks, wire in ((1, "full"), (2, "full"), (2, "int8"), (4, "full"), (4, "int8")):
            ours = alone if ranks == 1 else log_probabilities(model, tokens, ranks, wire)
            perplexity = torch.nn.functional.nll_loss(ours, tokens[1:]).exp()
            kl = torch.nn.functional.kl_div(ours, alone, reduction="batchmean", log_target=True)
            same = (ours.argmax(1) == alone.argmax(1)).float().mean()
            print(f"| {context} | {ranks} | {wire} | {perplexity:.3f} | {kl:.1e} | {same:.1%} |")


if __name__ == "__main__":
    main()
