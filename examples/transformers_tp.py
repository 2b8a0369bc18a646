"""transformers' own tensor parallelism on commkit: only the backend's name is ours.

    torchrun --nproc-per-node 3 examples/transformers_tp.py        # --backend gloo, or nccl

It needs commkit[llama].
"""

import argparse
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer


def generate(checkpoint: str, prompt: list[int], count: int) -> tuple[list[int], float]:
    """Greedy tokens, and how many came a second. Runs on every rank."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, tp_plan="auto")
    tokens = torch.tensor([prompt], device=model.device)
    model.generate(tokens, do_sample=False, max_new_tokens=2)  # sets the group up
    start = time.perf_counter()
    new = model.generate(tokens, do_sample=False, max_new_tokens=count)[0, len(prompt) :].tolist()
    return new, len(new) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--backend", default="commkit")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The three largest cities of Italy are")
    parser.add_argument("--tokens", type=int, default=24)
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens, rate = generate(args.model, tokenizer(args.prompt).input_ids, args.tokens)
    if dist.get_rank() == 0:
        print(
            f"{args.prompt}{tokenizer.decode(tokens)}\n{rate:.1f} tokens a second on {args.backend}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
