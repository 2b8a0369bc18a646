import pytest
import torch
from integrations.torch_backend.test_programs import sharded_tokens
from tp_llama import generate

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


def test_three_ranks_generate_what_transformers_does(cpu, unsharded):
    prompt, expected = unsharded
    for tokens, _ in cpu(3).run(generate, CHECKPOINT, prompt, 16, torch.float32):
        assert tokens == expected


def test_transformers_own_tensor_parallelism_runs_on_commkit(unsharded):
    prompt, expected = unsharded
    with Ranks(3, device="cpu") as ranks:
        for tokens, _, calls in ranks.run(sharded_tokens, "commkit", CHECKPOINT, prompt, 16):
            assert tokens == expected and calls >= 60 * len(tokens)
