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


def test_sampling_in_a_graph(gpu, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tp_llama import Settings, generate

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, vocab_size=1001, eos_token_id=None, initializer_range=0.1
    )
    torch.manual_seed(0)
    model, prompt = transformers.LlamaForCausalLM(config), [5, 17, 400, 3, 999]
    model.save_pretrained(tmp_path)
    how = Settings(temperature=2.0, top_k=20, top_p=0.9, prefill_parts=2)
    first, second = gpu(2).run(generate, str(tmp_path), prompt, 24, torch.float32, how)
    tokens, log_probabilities, _ = first
    assert second[0] == tokens

    table = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(1)
    drawn = table[range(len(tokens)), tokens]
    assert log_probabilities == pytest.approx(drawn.tolist(), abs=1e-3)
    places = (table > drawn[:, None]).sum(1)
    assert places.max() < how.top_k
    assert len(places[1:].unique()) > 4  # each replay draws anew
