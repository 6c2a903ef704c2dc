import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosswind import EngineError, RequestOutputKind, SamplingParams
from crosswind.backend.step import TopLogprobs
from crosswind.engine.messages import EngineOutputs, RequestFailure, RequestStarted, Token
from crosswind.text.output_processor import OutputProcessor
from crosswind.text.reply import ChoiceState
from tests.support.front_end import EOS, input_processor, tokenizer

CUMULATIVE, DELTA, FINAL_ONLY = RequestOutputKind
TOP = TopLogprobs(3, [70, 71], [-0.1, -0.2])


class Scripted:
    """One prompt, whose choices have the request ids 0, 1 and so on. The test plays the engine."""

    def __init__(self, kind=FINAL_ONLY, **fields):
        (self.prepared,) = input_processor(tokenizer()).read([[80, 81, 82]], [SamplingParams(**fields)])
        self.output_processor, self.heard = OutputProcessor(tokenizer()), []
        self.reply = self.output_processor.add(
            self.prepared, kind, lambda reply: self.heard.append(reply.error or reply.take())
        )

    def send(self, token_id, finish_reason=None, choice=0, top=None):
        return self.output_processor.read(EngineOutputs(tokens=[Token(choice, token_id, -0.5, top, finish_reason)]))

    def say(self, text, ending="length", top=None):
        ids = tokenizer().hf.encode(text, add_special_tokens=False)
        return [self.send(token, ending if at == len(ids) else None, top=top) for at, token in enumerate(ids, 1)]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    parts=st.lists(st.sampled_from([" the", " dog", "🌶", ",", "<s>"]), min_size=1, max_size=6),
    stop=st.lists(st.sampled_from(["he d", "🌶,", "g", ",,"]), max_size=2),
    include_stop=st.booleans(),
    ending=st.sampled_from(["stop", "length"]),
    logprobs=st.booleans(),
)
def test_deltas_and_snapshots_add_up_to_the_whole(parts, stop, include_stop, ending, logprobs):
    heard = {}
    for kind in RequestOutputKind:
        run = Scripted(kind, stop=stop, include_stop_str_in_output=include_stop, logprobs=2 if logprobs else None)
        run.say("".join(parts), ending, TOP if logprobs else None)
        assert [output.finished for output in run.heard] == [False] * (len(run.heard) - 1) + [True]
        heard[kind] = [output.outputs[0] for output in run.heard]
    (whole,), deltas = heard[FINAL_ONLY], heard[DELTA]
    assert heard[CUMULATIVE][-1] == whole
    assert all(whole.text.startswith(snapshot.text) for snapshot in heard[CUMULATIVE])
    assert [len(snapshot.token_ids) for snapshot in heard[CUMULATIVE]] == list(range(1, len(whole.token_ids) + 1))
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert [entry for delta in deltas for entry in delta.logprobs or []] == (whole.logprobs or [])
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == (whole.finish_reason, whole.stop_reason)
    assert whole.cumulative_logprob == -0.5 * len(whole.token_ids)


def test_a_stop_string_ends_the_request_in_the_engine_and_later_tokens_are_dropped():
    run = Scripted(stop="do")
    assert run.say(" the dog sleeps") == [[], [0], []]
    (choice,) = run.heard[0].outputs
    assert (choice.text, len(choice.token_ids), choice.finish_reason, choice.stop_reason) == (" the ", 2, "stop", "do")


@pytest.mark.parametrize(
    ("text", "fields", "shown", "reason"),
    [
        (" the</s>", {"skip_special_tokens": False}, " the", None),
        (" the</s>", {"skip_special_tokens": False, "include_stop_str_in_output": True}, " the</s>", None),
        (" the</s>", {"ignore_eos": True, "stop_token_ids": [EOS]}, " the", EOS),
        (" the<s>", {"stop": "e!"}, " the", 1),
    ],
)
def test_a_stop_token_stays_in_the_ids_but_not_in_the_text(text, fields, shown, reason):
    run = Scripted(**fields)
    run.say(text, "stop")
    (choice,) = run.heard[0].outputs
    assert (choice.text, len(choice.token_ids), choice.finish_reason, choice.stop_reason) == (shown, 2, "stop", reason)


def test_a_listener_that_waits_gets_everything_in_one_delta():
    run = Scripted(DELTA, n=2)
    run.reply.listener = lambda reply: None
    run.say(" the dog")
    assert [(c.index, c.text, c.finish_reason) for c in run.reply.take().outputs] == [(0, " the dog", "length")]
    assert run.reply.take().outputs == []


def test_a_delta_looks_only_at_the_choices_that_have_news(monkeypatch):
    looks, has_delta = itertools.count(), ChoiceState.has_delta.fget
    monkeypatch.setattr(ChoiceState, "has_delta", property(lambda choice: (next(looks), has_delta(choice))[1]))
    run = Scripted(DELTA, n=100)
    for index in range(100):
        run.send(90, "length", choice=index)
    assert [[choice.index for choice in output.outputs] for output in run.heard] == [[index] for index in range(100)]
    assert next(looks) <= 200


def test_the_first_output_waits_for_the_whole_prompts_scores():
    run = Scripted(DELTA, n=2, prompt_logprobs=2)
    run.send(90, "length", choice=1)
    run.send(81, top=TOP)
    run.send(82, top=TOP)
    assert not run.heard
    run.send(91)
    run.send(92, "length")
    first, second = run.heard
    assert [entry and list(entry) for entry in first.prompt_logprobs] == [None, [81, 70, 71], [82, 70, 71]]
    assert [entry.rank for entry in first.prompt_logprobs[1].values()] == [3, 1, 2]
    assert [choice.token_ids for choice in first.outputs] == [[91], [90]]
    assert second.prompt_logprobs is None and second.finished


def test_metrics_follow_the_request():
    run = Scripted()
    run.output_processor.read(EngineOutputs(started=[RequestStarted(0, run.prepared.arrival_time + 2, 16)]))
    run.say(" the dog sleeps")
    (output,) = run.heard
    metrics = output.metrics
    assert (metrics.time_in_queue, output.num_cached_tokens) == (2, 16)
    assert metrics.arrival_time <= metrics.first_token_time <= metrics.last_token_time == metrics.finished_time


def test_one_choice_failing_fails_the_prompt_and_frees_its_siblings():
    run = Scripted(n=3)
    run.send(90, "length", choice=2)
    assert 1 in run.output_processor.read(
        EngineOutputs(failed=[RequestFailure(0, "no numbers"), RequestFailure(0, "again")])
    )
    assert [str(error) for error in run.heard] == ["no numbers"]
    with pytest.raises(EngineError, match="no numbers"):
        run.reply.take()


def test_an_abort_gives_what_there_is_once():
    run = Scripted(stop="dog!")
    run.say(" the dog", ending=None)
    assert [run.output_processor.abort(run.reply) for _ in range(2)] == [[0], []]
    assert [(output.outputs[0].text, output.outputs[0].finish_reason) for output in run.heard] == [
        (" the dog", "abort")
    ]
