"""Shards a Llama-family checkpoint across ranks and generates text. Needs commkit[llama].

python examples/tp_llama.py --ranks 3 --prompt "What is the capital of France?"
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import commkit
from commkit.testing import Ranks

T = TypeVar("T")
Normed = Callable[[], tuple[Tensor, Tensor]]  # gives a norm and a residual, once they are needed


@dataclass(frozen=True)
class Settings:
    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 50
    top_p: float = 1.0
    prefill_parts: int = 1
    wire: str | None = None


GREEDY = Settings()


class ShardedLlama:
    """This rank's heads, MLP columns and share of the vocabulary, with a static KV cache."""

    def __init__(
        self, model: Any, device: str, batch: int, length: int, wire: str | None = None
    ) -> None:
        self.wire = wire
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
        out = commkit.all_reduce_rms_norm(x, weight, residual, eps=self.eps, wire=self.wire)
        return out.norm, out.residual

    def begin_reduce(self, x: Tensor, residual: Tensor, weight: Tensor, overlaps: bool) -> Normed:
        if not overlaps:
            results = self.reduce_and_norm(x, residual, weight)
            return lambda: results
        pending = commkit.start(
            commkit.all_reduce_rms_norm, x, weight, residual, eps=self.eps, wire=self.wire
        )
        return lambda: (pending.wait().norm, pending.wait().residual)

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

    def embed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        residual = self.embedding[tokens]
        return functional.rms_norm(residual, residual.shape[-1:], self.norms[0], self.eps), residual

    def own_logits(self, tokens: Tensor, positions: Tensor, parts: int = 1) -> Tensor:
        """This rank's logits after the last of `tokens[batch, n]`, at `positions[n]`.

        With several parts, each one's sum runs under the next one's matmuls.
        """
        normed: list[Normed] = [partial(self.embed, each) for each in tokens.chunk(parts, 1)]
        overlaps = len(normed) > 1
        for index, (qkv, out, gate_up, down) in enumerate(self.layers):
            for part, own_positions in enumerate(positions.chunk(parts)):
                x, residual = normed[part]()
                x = self.attend(x @ qkv.T, own_positions, *self.cache[index]) @ out.T
                normed[part] = self.begin_reduce(x, residual, self.norms[2 * index + 1], overlaps)
            for part in range(len(normed)):
                x, residual = normed[part]()
                gate, up = (x @ gate_up.T).chunk(2, -1)
                x = (functional.silu(gate) * up) @ down.T
                normed[part] = self.begin_reduce(x, residual, self.norms[2 * index + 2], overlaps)
        x, _ = normed[-1]()
        return x[:, -1] @ self.head.T

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.gather(self.own_logits(tokens, positions))[:, : self.vocabulary]

    def own_columns(self, logits: Tensor) -> tuple[Tensor, int]:
        """The logits without padding, and their first column's place in the vocabulary."""
        start = self.rank * len(self.head)
        return logits[:, : max(0, self.vocabulary - start)], start

    def greedy(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The next tokens, as [batch, 1], without a gather of the logits."""
        return commkit.sharded_argmax(*self.own_columns(self.own_logits(tokens, positions)))[1][
            :, None
        ]

    def sample(self, tokens: Tensor, positions: Tensor, how: Settings) -> tuple[Tensor, Tensor]:
        """The next tokens and their log-probabilities. Ranks with one seed draw alike."""
        logits, start = self.own_columns(self.own_logits(tokens, positions, how.prefill_parts))
        values, indices, lse = commkit.sharded_topk(logits, how.top_k, start)
        choice = torch.zeros_like(indices[:, :1])
        if how.temperature:
            chances = (values / how.temperature).softmax(1)
            chances = chances.masked_fill(chances.cumsum(1) - chances >= how.top_p, 0)
            choice = (chances / torch.empty_like(chances).exponential_()).argmax(1, keepdim=True)
        return indices.gather(1, choice), values.gather(1, choice) - lse[:, None]


def captured(step: Callable[[], T]) -> Callable[[], T]:
    step()  # one eager call prepares all that the graph needs
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return lambda: (graph.replay(), result)[1]


@torch.no_grad()
def generate(
    checkpoint: str, prompt: list[int], count: int, dtype: torch.dtype, how: Settings = GREEDY
) -> tuple[list[int], list[float], float]:
    """The tokens, their log-probabilities, and how many came a second. Runs on every rank."""
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    whole = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    stops = torch.tensor(whole.generation_config.eos_token_id or []).flatten().tolist()
    model = ShardedLlama(whole, device, 1, len(prompt) + count, how.wire)
    del whole

    torch.manual_seed(0)
    positions = torch.arange(len(prompt), device=device)
    token, first = model.sample(torch.tensor([prompt], device=device), positions, how)
    position, tokens, log_probabilities = positions[-1:] + 1, [int(token)], [float(first)]

    step = partial(model.sample, token, position, how)
    decode = captured(step) if device == "cuda" else step
    start = time.perf_counter()
    while len(tokens) < count and tokens[-1] not in stops:
        new_token, log_probability = decode()
        token.copy_(new_token)
        position += 1
        tokens.append(int(token))
        log_probabilities.append(float(log_probability))
    commkit.synchronize()
    return tokens, log_probabilities, (len(tokens) - 1) / (time.perf_counter() - start)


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
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the best token")
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--logprobs", action="store_true", help="print each token's")
    parser.add_argument("--prefill-parts", type=int, default=1, help="overlap sums with matmuls")
    parser.add_argument("--wire", choices=("full", "int8"))
    args = parser.parse_args()
    if args.temperature < 0 or not 0 < args.top_p <= 1 or min(args.top_k, args.prefill_parts) < 1:
        parser.error("it needs --temperature >= 0, --top-p in (0, 1], and positive counts")
    how = Settings(args.temperature, args.top_k, args.top_p, args.prefill_parts, args.wire)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    with Ranks(args.ranks, env={"COMMKIT_BACKEND": args.backend}) as ranks:
        dtype = torch.bfloat16 if ranks.device == "cuda" else torch.float32
        job = (args.model, prompt["input_ids"], args.tokens, dtype, how)
        tokens, log_probabilities, rate = ranks.run(generate, *job, timeout=3600)[0]
    if args.logprobs:
        for token, log_probability in zip(tokens, log_probabilities, strict=True):
            print(f"{log_probability:8.3f}  {tokenizer.decode(token)!r}")
    print(f"{tokenizer.decode(tokens, skip_special_tokens=True)}\n{rate:.1f} tokens a second")


if __name__ == "__main__":
    main()
