import torch
from tp_llama import generate

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_three_ranks_generate_what_transformers_does(cpu):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(CHECKPOINT)(
        "The three largest cities of Italy are"
    ).input_ids
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=16)
    tokens = cpu(3).run(generate, CHECKPOINT, prompt, 16, torch.float32)
    assert len(tokens[0]) > 8 and tokens == [expected[0, len(prompt) :].tolist()] * 3
