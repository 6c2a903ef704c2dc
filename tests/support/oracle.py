"""transformers in float32, as the judge of what a model should have said."""

from pathlib import Path

import torch
import transformers

from tests.support.chatglm import TWIN


class Oracle:
    def __init__(self, model):
        """`model` is a name, a folder or a model of transformers."""
        if isinstance(model, torch.nn.Module):
            self.model = model
            return
        if (twin := Path(model) / TWIN).is_dir():
            model = twin
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")  # the default, SDPA, leaves the cap out

    @torch.inference_mode()
    def logprobs(self, token_ids):
        """[tokens, vocabulary]: row i is the distribution of the token after token i."""
        return self.model(torch.tensor([list(token_ids)])).logits[0].log_softmax(-1)

    def assert_greedy(self, prompt_ids, output_ids, logprobs=None, tolerance=2e-3):
        """Each token was the best, or tied with it within the tolerance, and its reported logprob is right."""
        expected = self.logprobs([*prompt_ids, *output_ids])[len(prompt_ids) - 1 : -1]
        taken = expected.gather(1, torch.tensor(list(output_ids)).unsqueeze(1)).squeeze(1)
        torch.testing.assert_close(taken, expected.max(-1).values, atol=tolerance, rtol=0)
        if logprobs is not None:
            torch.testing.assert_close(torch.tensor(logprobs), taken, atol=tolerance, rtol=0)
