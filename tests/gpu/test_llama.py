import pytest
import torch

pytestmark = pytest.mark.gpu


@torch.no_grad()
def decode_steps():
    from decode import random_llama
    from tp_llama import ShardedLlama, captured

    def error(got, wanted):
        return ((got.float() - wanted.float()).norm() / wanted.float().norm()).item()

    whole = random_llama.__wrapped__(layers=2, vocabulary=8190)  # 4 ranks do not divide it
    tokens = torch.arange(12, device="cuda").view(2, 6)
    positions = torch.arange(6, device="cuda")
    model = ShardedLlama(whole, "cuda", 2, 16)
    model(tokens[:, :5], positions[:5])
    last, position = tokens[:, 5:].clone(), positions[5:].clone()
    eager = model(last, position)
    compiled = torch.compile(model.__call__, fullgraph=True)
    replayed = captured(lambda: compiled(last, position))()

    # Rounding is what separates the unsharded model in bf16 from itself in fp32.
    unsharded = whole(tokens).logits[:, -1]
    exact = whole.float()(tokens).logits[:, -1]
    return error(unsharded, exact), error(eager, exact), error(replayed, eager)


@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_compiled_and_captured_logits(gpu, ranks):
    pytest.importorskip("transformers")
    for rounding, sharding, compiling in gpu(ranks).run(decode_steps):
        assert sharding < 1.5 * rounding < 0.05
        assert compiling < 2 * rounding
