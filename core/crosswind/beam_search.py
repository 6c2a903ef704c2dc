"""What `LLM.beam_search` gives back."""

from dataclasses import dataclass

from crosswind.outputs import Logprobs


@dataclass
class BeamSearchSequence:
    """As in vLLM, `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    logprobs: list[Logprobs]
    """An entry for each generated token."""
    cum_logprob: float
    text: str | None
    """None if there is no tokenizer."""
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best comes first."""
