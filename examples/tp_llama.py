"""Shards a Llama-family checkpoint across ranks and generates text. Needs commkit[llama].

python examples/tp_llama.py --ranks 3 --prompt "What is the capital of France?"
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import commkit
from commkit.testing import Ranks


class ShardedLlama:
    """This rank's heads, MLP columns and share of the vocabulary, with a static KV cache."""

    def __init__(self, model: Any, device: str, batch: int, length: int) -> None:
        self.rank, ranks, config = dist.get_rank(), dist.get_world_size(), model.config
        if config.num_key_value_heads % ranks:
            raise ValueError(f"{ranks} ranks do not divide {config.num_key_value_heads} KV heads")
        if any(name.endswith(("bias", "q_norm.weight")) for name in model.state_dict()):
            raise ValueError("this example takes plain Llama layers, without biases or QK-norm")

        def shard(*linears: Any, dim: int = 0) -> Tensor:
            parts = [linear.weight.data.tensor_split(ranks, dim)[self.rank] for linear in linears]
            return torch.cat(parts).to(device)

        body = model.model
        self.layers = [
            (
                shard(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                shard(layer.self_attn.o_proj, dim=1),
                shard(layer.mlp.gate_proj, layer.mlp.up_proj),
                shard(layer.mlp.down_proj, dim=1),
            )
            for layer in body.layers
        ]
        norms = [n for x in body.layers for n in (x.input_layernorm, x.post_attention_layernorm)]
        self.norms = [norm.weight.data.to(device) for norm in (*norms, body.norm)]
        self.embedding = body.embed_tokens.weight.data.to(device)
        self.vocabulary, self.eps = config.vocab_size, config.rms_norm_eps
        head = functional.pad(model.lm_head.weight.data, (0, 0, 0, -self.vocabulary % ranks))
        self.head = head.chunk(ranks)[self.rank].to(device, copy=True)

        positions = torch.arange(length, device=body.norm.weight.device)[None]
        self.cos, self.sin = (x[0].to(device) for x in body.rotary_emb(body.norm.weight, positions))
        kv_heads = config.num_key_value_heads // ranks
        self.heads = [config.num_attention_heads // ranks, kv_heads, kv_heads]
        shape = (batch, kv_heads, length, self.cos.shape[-1])
        self.cache = [[self.embedding.new_zeros(shape) for _ in "kv"] for _ in self.layers]

    def reduce_and_norm(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        out = commkit.all_reduce_rms_norm(x, weight, residual, eps=self.eps)
        return out.norm, out.residual

    def gather(self, logits: Tensor) -> Tensor:
        return commkit.all_gather(logits, dim=-1)

    def attend(self, qkv: Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        def rotate(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return x * self.cos[positions] + torch.cat([-high, low], -1) * self.sin[positions]

        q, k, v = qkv.unflatten(-1, (sum(self.heads), -1)).transpose(1, 2).split(self.heads, 1)
        keys.index_copy_(2, positions, rotate(k))
        values.index_copy_(2, positions, v)
        seen = torch.arange(keys.shape[2], device=qkv.device) <= positions[:, None]
        mixed = functional.scaled_dot_product_attention(
            rotate(q), keys, values, seen, enable_gqa=True
        )
        return mixed.transpose(1, 2).flatten(2)

    def own_logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """This rank's logits after the last of `tokens[batch, n]`, at `positions[n]`."""
        residual = self.embedding[tokens]
        x = functional.rms_norm(residual, residual.shape[-1:], self.norms[0], self.eps)
        for index, (qkv, out, gate_up, down) in enumerate(self.layers):
            x = self.attend(x @ qkv.T, positions, *self.cache[index]) @ out.T
            x, residual = self.reduce_and_norm(x, residual, self.norms[2 * index + 1])
            gate, up = (x @ gate_up.T).chunk(2, -1)
            x = (functional.silu(gate) * up) @ down.T
            x, residual = self.reduce_and_norm(x, residual, self.norms[2 * index + 2])
        return x[:, -1] @ self.head.T

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.gather(self.own_logits(tokens, positions))[:, : self.vocabulary]

    def greedy(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The next tokens, as [batch, 1], without a gather of the logits."""
        start = self.rank * len(self.head)
        logits = self.own_logits(tokens, positions)[:, : max(0, self.vocabulary - start)]
        return commkit.sharded_argmax(logits, start)[1][:, None]


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    step()  # one eager call prepares all that the graph needs
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return lambda: (graph.replay(), result)[1]


@torch.no_grad()
def generate(
    checkpoint: str, prompt: list[int], count: int, dtype: torch.dtype
) -> tuple[list[int], float]:
    """Greedy tokens, and how many were decoded a second. Runs on every rank."""
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    whole = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    stops = torch.tensor(whole.generation_config.eos_token_id or []).flatten().tolist()
    model = ShardedLlama(whole, device, 1, len(prompt) + count)
    del whole

    positions = torch.arange(len(prompt), device=device)
    token = model.greedy(torch.tensor([prompt], device=device), positions)
    position, tokens = positions[-1:] + 1, [int(token)]

    def step() -> Tensor:
        return model.greedy(token, position)

    decode = captured(step) if device == "cuda" else step
    start = time.perf_counter()
    while len(tokens) < count and tokens[-1] not in stops:
        token.copy_(decode())
        position += 1
        tokens.append(int(token))
    commkit.synchronize()
    return tokens, (len(tokens) - 1) / (time.perf_counter() - start)


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder"
    )
    parser.add_argument("--ranks", type=int, default=3, help="must divide the model's KV heads")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--backend", default="auto", help="a provider, such as gloo")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    with Ranks(args.ranks, env={"COMMKIT_BACKEND": args.backend}) as ranks:
        dtype = torch.bfloat16 if ranks.device == "cuda" else torch.float32
        job = (args.model, prompt["input_ids"], args.tokens, dtype)
        tokens, rate = ranks.run(generate, *job, timeout=3600)[0]
    print(f"{tokenizer.decode(tokens, skip_special_tokens=True)}\n{rate:.1f} tokens a second")


if __name__ == "__main__":
    main()
