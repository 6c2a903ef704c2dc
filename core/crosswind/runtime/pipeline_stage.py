"""One stage of a pipeline: it receives the residual stream from the stage before, and sends it to the next."""

from dataclasses import replace

import torch
from torch import Tensor, distributed

from crosswind.backend import Batch, Setup
from crosswind.models.ops import Ops
from crosswind.models.types import Forward


class PipelineStage:
    """Every stage runs the same steps in the same order, so each knows the shape of what it receives.

    A rank talks to the ranks with its own number in the neighbouring stages. The transfers stay outside any graph.
    """

    def __init__(self, setup: Setup, ops: Ops) -> None:
        self._setup, self._ops = setup, ops
        self._sending: tuple[distributed.Work | None, Tensor] | None = None  # keeps the tensor alive until it is sent

    def wrap(self, hidden_states: Forward, finish: Forward) -> Forward:
        """This stage's `forward_tensor`. Only the last stage runs `finish`. The others return no rows of logits."""
        setup = self._setup

        def forward(batch: Batch[Tensor]) -> Tensor:
            if not setup.is_first_stage:
                batch = replace(batch, hidden_states=self.receive(self.new_buffer(len(batch.input_ids))))
            if setup.is_last_stage:
                return finish(batch)
            hidden = hidden_states(replace(batch, lm_head_indices=None))
            self.send(hidden)
            return hidden.new_empty((0, setup.spec.vocab_size))

        return forward

    def new_buffer(self, tokens: int) -> Tensor:
        return torch.zeros((tokens, self._ops.spec.hidden_size), dtype=self._ops.hidden_dtype, device=self._ops.device)

    def receive(self, buffer: Tensor) -> Tensor:
        received = buffer.to(transfer_device(buffer.device))
        distributed.recv(received, distributed.get_rank() - self._setup.ranks)
        return buffer.copy_(received)

    def send(self, hidden: Tensor) -> None:
        """Waits only for the transfer before this one, so the stage goes on while the next stage is still busy."""
        self._ops.flush()
        copy = hidden.to(transfer_device(hidden.device), copy=True)  # the next step may reuse the memory of `hidden`
        if self._sending and (previous := self._sending[0]):
            previous.wait()
        self._sending = distributed.isend(copy, distributed.get_rank() + self._setup.ranks), copy


def transfer_device(device: torch.device) -> torch.device:
    """gloo sends and receives only host memory."""
    return torch.device("cpu") if distributed.get_backend() == "gloo" else device
