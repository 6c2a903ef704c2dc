import pytest
import torch
import transformers

from crosswind import LLM, SamplingParams


def test_it_runs_natively_and_follows_transformers(tmp_path):
    sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 5}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = transformers.SmolLM3ForCausalLM(
        transformers.SmolLM3Config(**sizes, **tokens, num_attention_heads=4, initializer_range=0.2)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # at its default of 1, a norm that is mixed up with another would go unnoticed
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)

    prompt = list(range(3, 60))
    with LLM(tmp_path, model_impl="native", device="cpu", skip_tokenizer_init=True, max_num_batched_tokens=32) as llm:
        (output,) = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    for row, token, entry in zip(expected, prompt[1:], output.prompt_logprobs[1:], strict=False):
        assert entry[token].logprob == pytest.approx(row[token].item(), abs=2e-3)
