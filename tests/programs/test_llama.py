import pytest
import torch
from integrations.torch_backend.test_programs import sharded_tokens
from tp_llama import Settings, generate

from commkit.testing import Ranks

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def unsharded():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(CHECKPOINT)(
        "The three largest cities of Italy are"
    ).input_ids
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=16)
    assert expected.shape[1] > len(prompt) + 8
    return prompt, expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("how", [Settings(), Settings(prefill_parts=3), Settings(5.0, top_p=1e-3)])
def test_three_ranks_generate_what_transformers_does(cpu, unsharded, how):
    prompt, expected = unsharded
    for tokens, _, _ in cpu(3).run(generate, CHECKPOINT, prompt, 16, torch.float32, how):
        assert tokens == expected


def test_ranks_sample_alike_and_give_the_models_log_probabilities(cpu, unsharded):
    from transformers import AutoModelForCausalLM

    prompt, greedy = unsharded
    outcomes = cpu(3).run(generate, CHECKPOINT, prompt, 8, torch.float32, Settings(3.0, 20, 0.95))
    tokens, log_probabilities, _ = outcomes[0]
    assert all(each[0] == tokens for each in outcomes) and tokens != greedy[: len(tokens)]
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    table = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(1)
    assert log_probabilities == pytest.approx(table[range(len(tokens)), tokens].tolist(), abs=1e-3)


def test_transformers_own_tensor_parallelism_runs_on_commkit(unsharded):
    prompt, expected = unsharded
    with Ranks(3, device="cpu") as ranks:
        for tokens, _, calls in ranks.run(sharded_tokens, "commkit", CHECKPOINT, prompt, 16):
            assert tokens == expected and calls >= 60 * len(tokens)
