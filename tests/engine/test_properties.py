"""Random traffic through a small cache. `Simulation` checks every step, and every output against the request alone."""

import random
from collections import Counter

import pytest

from crosswind.backend import Adapter, SamplingParams
from crosswind.engine.cache_config import CacheConfig
from crosswind.engine.messages import BeamSearchConfig
from crosswind.engine.startup.cache_size import max_blocks
from tests.support.simulation import Simulation, image
from tests.support.toy_model import LOOPING, PLAIN, SCORING, VOCABULARY, ToyGrammars, ban_by_length

BACKENDS = {
    "chunked": {},
    "whole prompts": {"chunked_prefill": False},
    "unmixed": {"mixed_batches": False},
    "unpaged": {"paged_prefill": False, "chunked_prefill": False},
    "unmixed and unpaged": {"mixed_batches": False, "paged_prefill": False, "chunked_prefill": False},
}

CACHES = {  # each paged group's window, and whether there is recurrent state
    "full": ((None,), False),
    "window": ((5,), False),
    "mixed windows": ((None, 2, 7), False),
    "recurrent": ((None,), True),
    "recurrent and window": ((None, 4), True),
}

VARIED_BACKENDS = [
    ("chunked", "ngram"),
    ("chunked", "model"),
    ("whole prompts", "model"),
    ("unmixed", None),
    ("unpaged", None),
]
ADAPTERS = [Adapter(name, "", name.encode(), 8) for name in "abc"]


def give_up(prompt, output, logits):
    if len(output) == 2:
        raise KeyError("no more")


class Traffic:
    BLOCKS, STEP_TOKENS, SPARE_LOGITS = (6, 9, 14, 24), (1, 3, 8, 64), (0, 5)

    def __init__(self, seed, backend, in_flight, swap, drafts=None, cache="full"):
        self.random = rng = random.Random(repr((seed, backend, in_flight, swap)))
        limits = BACKENDS[backend]
        self.paged = limits.get("paged_prefill", True)
        block_size, blocks = rng.choice([1, 2, 4]), rng.choice(self.BLOCKS)
        self.max_model_len = min(blocks * block_size, 40)
        max_tokens = rng.choice(self.STEP_TOKENS) if limits.get("chunked_prefill", True) else self.max_model_len
        max_num_seqs = min(rng.choice([1, 3, 6, 6]), max_tokens)
        self.prefix_caching = self.paged and rng.random() < 0.75
        windows, recurrent = CACHES[cache]
        if cache != "full":  # from the fewest blocks that the longest request needs
            sizes = CacheConfig(block_size, 0, windows=windows, max_chunk=max_tokens)
            blocks = max_blocks(sizes, self.max_model_len) + rng.choice([0, 0, 3, blocks])
        self.sim = Simulation(
            windows=windows,
            states=rng.choice([2, 3, 5, 12]) if recurrent else 0,
            host_states=rng.choice([1, 6]) if recurrent and swap else 0,
            block_size=block_size,
            blocks=blocks,
            host_blocks=rng.choice([2, 6, 40]) if swap else 0,
            in_flight=in_flight,
            stages=in_flight if in_flight > 2 else 1,
            priority_scheduling=rng.random() < 0.6,
            prefix_caching=self.prefix_caching,
            max_model_len=self.max_model_len,
            max_num_seqs=max_num_seqs,
            max_tokens=max_tokens,
            max_logit_rows=max_num_seqs + rng.choice(self.SPARE_LOGITS),
            max_admitted_tokens=rng.choice([6, 1000, 1000]),
            max_prefill_tokens_while_streaming=rng.choice([None, 1, 3]) if backend == "chunked" else None,
            watermark=0 if seed % 2 else 0.2,  # the default would round to no block in so small a cache
            drafts=drafts,
            **limits,
        )
        self.texts = [self.tokens(self.max_model_len) for _ in range(2)]

    def tokens(self, count):
        return [self.random.randrange(VOCABULARY) for _ in range(count)]

    def arrive(self):
        rng, sim = self.random, self.sim
        text = rng.choice(self.texts)
        if sim.requests and rng.random() < 0.3:  # the next turn of a conversation
            earlier = rng.choice(sim.requests)
            text = earlier.prompt_token_ids + [token_id for token_id, _, _ in sim.results[earlier.request_id]]
        prompt = text[: rng.randint(1, rng.choice([4, len(text)]))] + self.tokens(rng.choice([0, 0, 1, 5]))
        fields = {
            "max_tokens": rng.choice([1, 2, 7, 100]),
            "params": SCORING if self.paged and rng.random() < 0.2 else PLAIN,
            "stop_token_ids": tuple(self.tokens(rng.choice([0, 0, 2]))),
            "streamed": rng.random() < 0.3,
            "priority": rng.randint(-1, 2),
            "cache_salt": rng.choice([None, None, None, "", "None"]),
        }
        self.vary(fields)
        prompt = self.add_images(prompt, fields)
        count = rng.choice([1, 1, 1, 3])
        group = len(sim.requests) if count > 1 else None
        for _ in range(count):
            request_id = sim.add(prompt[: self.max_model_len - 1], sibling_group=group, **fields)
            if rng.random() < 0.05:
                sim.device.nan_at.add((request_id, rng.randint(1, len(prompt) + 3)))

    def vary(self, fields):
        pass

    def add_images(self, prompt, fields):
        return prompt

    def run(self):
        rng, sim = self.random, self.sim
        for _ in range(120):
            if len(sim.scheduler.requests) < 10 and rng.random() < 0.4:
                self.arrive()
            if sim.requests and rng.random() < 0.08:
                sim.abort(rng.choice(sim.requests[-10:]).request_id)
            if rng.random() < 0.01:
                sim.engine.reset_prefix_cache()
            if rng.random() < 0.015:
                sim.device.fail_in = rng.choice(["submit", "result"])
            if rng.random() < 0.3:
                sim.grammars.finish_compiling()
            sim.step()
        sim.device.fail_in = None
        sim.run()
        self.check_who_shared_blocks()
        self.check_every_row_is_free()

    def check_who_shared_blocks(self):
        for reader, writer in self.sim.device.slots_read:
            reader, writer = self.sim.requests[reader], self.sim.requests[writer]
            assert (reader.cache_salt, reader.adapter) == (writer.cache_salt, writer.adapter)
            if not self.prefix_caching and reader is not writer:
                assert reader.sibling_group == writer.sibling_group is not None

    def check_every_row_is_free(self):
        sim = self.sim
        for _ in range(sim.config.max_num_seqs):
            sim.add([0], max_tokens=1, cache_salt="last")
        first = len(sim.device.steps)
        sim.run()
        cache = sim.device.cache_config
        watermark = int(cache.num_blocks * sim.config.watermark)
        fit = sum(
            (index + 1) * len(cache.windows) + min(index, watermark) <= cache.num_blocks
            for index in range(cache.max_running(sim.config.max_num_seqs))
        )
        assert len({row for step in sim.device.steps[first:][: sim.config.stages] for row in step.rows}) == fit


class VariedTraffic(Traffic):
    """With grammars, processors, beams and adapters among the plain requests. Drafts need some room."""

    BLOCKS, STEP_TOKENS, SPARE_LOGITS = (9, 16, 30, 40), (4, 12, 64), (1, 5, 20)

    def vary(self, fields):
        rng = self.random
        fields["adapter"] = rng.choice([None, None, None, *ADAPTERS])
        if rng.random() < 0.25:
            fields["beams"] = BeamSearchConfig(
                rng.randint(1, 4), rng.choice([1, 0, 2.5, -1]), rng.choice([False, True, "never"])
            )
            fields["max_tokens"] = rng.choice([1, 3, 9])
            return
        processors = [[ban_by_length], [ban_by_length, give_up]]
        special = [SamplingParams(temperature=0, logits_processors=each) for each in processors]
        fields["max_tokens"] = rng.choice([fields["max_tokens"], 30])
        reporting = SamplingParams(temperature=0, logprobs=1)
        fields["params"] = rng.choice([fields["params"], reporting, LOOPING, LOOPING, rng.choice(special)])
        fields["constraint"] = rng.choice([None] * 12 + [*range(6), ToyGrammars.BROKEN, ToyGrammars.TOO_DEEP])


class ImageTraffic(VariedTraffic):
    """Most prompts repeat an earlier one up to the end of an image. Some then change that image, or add another."""

    def add_images(self, prompt, fields):
        rng, earlier = self.random, [each for each in self.sim.requests[-8:] if each.media]
        token_ids, media = [], []
        if earlier and rng.random() < 0.8:
            request = rng.choice(earlier)
            media = list(request.media[: rng.randint(1, len(request.media))])
            token_ids = request.prompt_token_ids[: media[-1].end + rng.choice([0, 0, 3])]
            if rng.random() < 0.8:
                fields.update(cache_salt=request.cache_salt, adapter=request.adapter)
            if rng.random() < 0.2:
                media[-1] = image(media[-1].start, media[-1].length, media[-1].digest + b"'")
        while not media or rng.random() < 0.3:
            token_ids += prompt[: rng.randint(0, 2)]
            length = rng.choice([1, 2, 5])
            if len(token_ids) + length >= self.max_model_len:
                break
            media.append(image(len(token_ids), length, b"%d" % length))
            token_ids += [0] * length
        fields["media"] = tuple(media)
        return token_ids + self.tokens(rng.choice([0, 1, 2, 6])) or prompt


def check(kind, seeds, backend, in_flight, swap, drafts=None, cache="full"):
    seen = Counter()
    for seed in seeds:
        traffic = kind(seed, backend, in_flight, swap, drafts, cache)
        print("seed", seed)
        traffic.run()
        stats = traffic.sim.engine.stats()
        seen.update(preemptions=stats.preemptions, hits=stats.prefix_hits, searches=len(traffic.sim.hypotheses))
        seen.update(accepted=stats.accepted_tokens, rejected=stats.draft_tokens - stats.accepted_tokens)
        for request_id, count in traffic.sim.cached_tokens.items():
            if count % traffic.sim.device.block_size:
                seen.update(image_hits=any(item.end == count for item in traffic.sim.requests[request_id].media))
        for step in traffic.sim.device.steps:
            seen.update(swaps=len(step.swap_in), copies=len(step.copies) + len(step.state_copies), guided=step.guided)
            seen.update(snapshots=len(step.state_snapshots), state_swaps=len(step.state_swap_in))
    # The traffic must reach the paths that it is meant to test.
    assert seen["preemptions"]
    assert bool(seen["swaps"]) == swap
    assert bool(seen["hits"]) == traffic.paged
    assert bool(seen["image_hits"]) == (traffic.paged and kind is ImageTraffic)
    if len(seeds) >= 10:  # copies are rare
        assert bool(seen["copies"]) == (traffic.paged or kind is not Traffic)
    assert bool(seen["searches"]) == bool(seen["guided"]) == (kind is not Traffic)
    assert bool(seen["accepted"]) == bool(seen["rejected"]) == bool(drafts)
    recurrent = CACHES[cache][1]
    assert bool(seen["snapshots"]) == (recurrent and traffic.paged) and bool(seen["state_swaps"]) == (
        recurrent and swap
    )


@pytest.mark.parametrize("swap", [False, True], ids=["recompute", "swap"])
@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 25), marks=pytest.mark.slow)], ids=["few", "many"])
def test_requests_yield_what_they_would_alone_and_leave_nothing_behind(seeds, backend, in_flight, swap):
    check(Traffic, seeds, backend, in_flight, swap)


@pytest.mark.parametrize("swap", [False, True], ids=["recompute", "swap"])
@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize(
    ("seeds", "backend", "drafts"),
    [
        *(pytest.param(range(3), "chunked", drafts, id=f"few-{drafts}") for drafts in ("ngram", "model")),
        *(pytest.param(range(3, 8), *case, marks=pytest.mark.slow, id=f"many-{case}") for case in VARIED_BACKENDS),
    ],
)
def test_so_do_grammars_processors_beams_adapters_and_drafts(seeds, backend, drafts, in_flight, swap):
    check(VariedTraffic, seeds, backend, in_flight, swap, drafts)


@pytest.mark.slow
@pytest.mark.parametrize(("in_flight", "swap"), [(1, False), (2, True)])
@pytest.mark.parametrize(("backend", "drafts"), [("chunked", "ngram"), ("whole prompts", "model"), ("unmixed", None)])
@pytest.mark.parametrize("cache", list(CACHES)[1:])
def test_so_does_every_kind_of_cache(cache, backend, drafts, in_flight, swap):
    if cache == "window" and drafts == "model":  # a draft model needs a table of full attention
        drafts = "ngram"
    check(VariedTraffic, range(5), backend, in_flight, swap, drafts, cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cache", "backend", "drafts", "stages", "swap"),
    [("full", "chunked", "model", 3, False), ("recurrent and window", "chunked", "ngram", 4, True)],
)
def test_so_does_a_pipeline(cache, backend, drafts, stages, swap):
    check(VariedTraffic, range(10), backend, stages, swap, drafts, cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "drafts", "in_flight", "swap"),
    [("chunked", "ngram", 2, True), ("whole prompts", "model", 1, False), ("unmixed", None, 3, True)],
)
@pytest.mark.parametrize("cache", CACHES)
def test_so_do_questions_about_images(cache, backend, drafts, in_flight, swap):
    if cache == "window" and drafts == "model":
        drafts = "ngram"
    check(ImageTraffic, range(8), backend, in_flight, swap, drafts, cache)


def test_traffic_in_which_two_requests_catch_up_through_one_block_of_the_draft_model():
    VariedTraffic(49, "whole prompts", 1, False, "model", "recurrent").run()


@pytest.mark.parametrize(("seed", "cache"), [(14, "recurrent and window"), (78, "full"), (198, "window")])
def test_traffic_in_which_the_requests_to_preempt_run_out(seed, cache):
    ImageTraffic(seed, "chunked", 2, True, "ngram", cache).run()


def test_a_pipeline_has_a_step_of_equal_size_for_each_stage():
    sim = Simulation(in_flight=4, stages=4)
    for token in range(8):
        sim.add([token], max_tokens=10)
    for _ in range(20):
        sim.step()
        assert len(sim.device.steps) - sim.device.waited_for == 4
    assert {len(step.rows) for step in sim.device.steps} == {2}
    sim.run()


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_request_that_needs_the_whole_cache_ends_though_others_never_stop_coming(backend, in_flight):
    sim = Simulation(blocks=10, host_blocks=6, in_flight=in_flight, prefix_caching=False, **BACKENDS[backend])
    for _ in range(5):
        sim.add([1, 2], max_tokens=9)
    large = sim.add([3] * 20, max_tokens=20)
    for _ in range(150):
        sim.add([4], max_tokens=3)
        sim.step()
    assert sim.endings[large] == "length"
    sim.run()
