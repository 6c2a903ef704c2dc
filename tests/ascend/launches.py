"""Holds an engine's steps to what is fast on a real NPU, by the simulator's trace."""

import itertools
from unittest import mock

from crosswind import SamplingParams
from crosswind.runtime import Decoder, TorchExecutor
from tests.ascend.simulator.trace import recording

STEPS = {
    "greedy": {"temperature": 0},
    "sampled": {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 1},
    "penalised": {"repetition_penalty": 1.2, "presence_penalty": 0.5, "logit_bias": {7: 1.0}, "logprobs": 2},
}


def assert_steps_are_fast(llm, most_launches):
    """No step runs an op on AICPU or waits, and in a decode, layer i takes at most `most_launches[i]` launches.

    Start the engine with `enforce_eager`. With `max_num_batched_tokens=100`, prompts and decodes also share a step.
    """
    for kind, settings in STEPS.items():
        params = SamplingParams(max_tokens=3, ignore_eos=True, **settings)
        traces, decodes = _trace_steps(llm, [[9, 8, 7], [5 + index % 25 for index in range(110)]], params)
        for trace in traces:
            assert not trace.on_aicpu, f"a {kind} step runs on AICPU: {set(trace.on_aicpu)}"
            assert not trace.waits, f"a {kind} step waits for the device: {set(trace.waits)}"
        assert decodes, "no decode ran eagerly"
        for layers, (number, most) in itertools.product(decodes, most_launches.items()):
            assert 0 < len(layers[number]) <= most, (
                f"layer {number} has {len(layers[number])} launches: {layers[number]}"
            )


def _trace_steps(llm, prompts, params):
    """The trace of each step, and for each decode, the launches of each layer."""
    traces, decodes, starts = [], [], []
    submit, hidden_states, ops_of = TorchExecutor.submit, Decoder.hidden_states, Decoder.ops_of

    def traced_submit(executor, step):
        with recording() as trace:
            traces.append(trace)
            return submit(executor, step)

    def start_layer(decoder, layer):
        starts.append(len(traces[-1].launches))
        return ops_of(decoder, layer)

    def traced_layers(decoder, batch):
        starts.clear()
        hidden = hidden_states(decoder, batch)
        if not batch.is_prefill:
            decodes.append([traces[-1].launches[start:end] for start, end in itertools.pairwise([*starts, None])])
        return hidden

    with (
        mock.patch.object(TorchExecutor, "submit", traced_submit),
        mock.patch.multiple(Decoder, ops_of=start_layer, hidden_states=traced_layers),
    ):
        llm.generate(prompts, params, use_tqdm=False)
    return traces, decodes
