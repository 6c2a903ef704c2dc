"""Media items in the scheduler and the prefix cache, on a fake executor."""

import random

import pytest

from crosswind.backend import Adapter
from crosswind.engine.messages import BeamSearchConfig
from tests.support.simulation import Simulation, image
from tests.support.toy_model import PLAIN, SCORING

CACHES = {
    "full": {},
    "window": {"windows": (5,)},
    "mixed windows": {"windows": (None, 2, 7)},
    "recurrent": {"states": 16},
}
every_cache = pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)


def ask(sim, question, *media, **fields):
    """The question's tokens follow the last image."""
    return sim.add([1] * media[-1].end + question, media=media, **fields)


def count_computed(sim, item):
    """How many tokens all the steps have computed at the item's positions."""
    chunks = (chunk for step in sim.device.steps for chunk in zip(step.starts, step.q_lens, strict=True))
    return sum(max(min(start + count, item.end) - max(start, item.start), 0) for start, count in chunks)


def test_the_prefix_cache_holds_what_comes_before_the_first_image_that_differs():
    sim = Simulation()
    first = image(5, 8)
    for media in [(first, image(14, 8)), (first, image(14, 8, b"b")), (image(6, 8),), (), (first, image(14, 8))]:
        sim.add([1] * 26, media=media)
        sim.run()
    assert list(sim.cached_tokens.values()) == [0, 13, 4, 4, 24]


def test_pixels_under_cached_tokens_are_not_sent_again():
    sim = Simulation()
    for digest in (b"a", b"b"):
        sim.add([1] * 19, media=(image(1, 8), image(10, 8, digest)))
        sim.run()
    _, second = (admission for step in sim.device.steps for admission in step.admitted)
    assert [bool(item.arrays) for item in second.media] == [False, True]


@every_cache
@pytest.mark.parametrize("arrival", ["together", "while it runs", "after it"])
@pytest.mark.parametrize("question_length", [1, 9])
@pytest.mark.parametrize("end", [3, 12, 13, 15])
def test_later_questions_compute_no_token_of_the_image(cache, end, question_length, arrival):
    sim, item = Simulation(in_flight=2, **cache), image(1, end - 1, bidirectional="states" not in cache)
    for token in (2, 3, 4):
        ask(sim, [token] * question_length, item, max_tokens=1 if arrival == "after it" else 6)
        if arrival != "together":
            sim.run() if arrival == "after it" else sim.step()
    sim.run()
    assert list(sim.cached_tokens.values()) == [0, end, end]
    assert count_computed(sim, item) == item.length


@every_cache
def test_a_question_that_arrives_with_the_first_waits_one_step(cache):
    sim = Simulation(**cache)
    for token in (2, 3, 4):
        ask(sim, [token] * 9, image(1, 12))
    sim.run()
    assert sim.device.seeds[:2] == [[0], [0, 1, 2]]


@every_cache
def test_choices_and_beams_compute_the_image_once(cache):
    sim, item = Simulation(prefix_caching=False, **cache), image(1, 12)
    for _ in range(3):
        ask(sim, [2], item, sibling_group=0)
    sim.run()
    assert count_computed(sim, item) == item.length
    ask(sim, [2], item, beams=BeamSearchConfig(3, 1, False))
    sim.run()
    assert count_computed(sim, item) == 2 * item.length


@every_cache
def test_a_question_with_one_more_image_hits_the_end_of_the_first(cache):
    sim = Simulation(**cache)
    for media in [(image(1, 12),), (image(1, 12), image(13, 2, b"b"))] * 2:
        ask(sim, [2 + len(sim.requests)], *media)
        sim.run()
    assert list(sim.cached_tokens.values()) == [0, 13, 13, 15]


@every_cache
def test_an_image_inside_one_block_is_a_hit_only_if_all_before_its_end_is_equal(cache):
    sim, adapter = Simulation(block_size=8, **cache), Adapter("a", "", b"a", 8)
    same = {"prompt": [1] * 5, "media": (image(1, 3),)}
    others = [{"media": (image(1, 3, b"b"),)}, {"media": (image(0, 1), image(1, 3))}, {"prompt": [2, 1, 1, 1, 1]}]
    for change in [{}, *others, {"cache_salt": "salt"}, {"adapter": adapter}, {}]:
        sim.add(**same | change)
        sim.run()
    assert list(sim.cached_tokens.values()) == [0, 0, 0, 0, 0, 0, 4]


@every_cache
def test_a_running_request_does_not_bring_its_image_back_after_a_reset(cache):
    sim = Simulation(block_size=16, **cache)
    ask(sim, [2], image(1, 4))
    sim.step()
    sim.engine.reset_prefix_cache()
    sim.run()
    ask(sim, [3], image(1, 4))
    sim.run()
    assert sim.cached_tokens[1] == 0


def test_the_block_where_an_image_ends_is_evicted_before_the_blocks_before_it():
    sim = Simulation(blocks=6)
    ask(sim, [2] * 3, image(1, 12), max_tokens=1)
    sim.run()
    sim.add([5] * 12, max_tokens=1)
    sim.run()
    ask(sim, [3], image(1, 12), max_tokens=1)
    sim.run()
    assert sim.cached_tokens[2] == 12


def test_without_a_free_block_for_the_copy_the_hit_ends_at_a_whole_block():
    sim = Simulation(blocks=4)
    for token in (2, 3):
        ask(sim, [token], image(1, 12), max_tokens=1)
        sim.run()
    assert sim.cached_tokens[1] == 12


@pytest.mark.parametrize("end", [12, 13])
def test_the_snapshots_of_the_questions_do_not_evict_the_snapshot_after_the_image(end):
    sim = Simulation(states=4)
    for token in range(2, 8):
        ask(sim, [token] * 12, image(1, end - 1))
        sim.run()
    assert list(sim.cached_tokens.values()) == [0] + [end] * 5


def test_a_stream_does_not_starve_an_image_that_is_longer_than_the_budget_for_prefill():
    sim = Simulation(max_tokens=20, max_prefill_tokens_while_streaming=5)
    sim.add([1], max_tokens=30, streamed=True)
    sim.step()
    sim.add([2] * 18, max_tokens=1, media=(image(2, 15, bidirectional=True),))
    sim.run()
    assert [step.q_lens for step in sim.device.steps[1:4]] == [[1, 2], [1, 15], [1, 1]]


@pytest.mark.parametrize("seed", range(20))
def test_no_chunk_ends_inside_an_image_that_attends_both_ways(seed):
    rng = random.Random(seed)
    limits = {"max_tokens": rng.randint(9, 20), "max_logit_rows": 9, "max_prefill_tokens_while_streaming": 4}
    cache = {"blocks": 30, "host_blocks": rng.choice([0, 40]), "windows": rng.choice([(None,), (None, 6)])}
    sim = Simulation(in_flight=rng.randint(1, 2), max_model_len=56, priority_scheduling=True, **limits, **cache)
    for _ in range(8):
        media, position = [], rng.choice([0, 3])
        for _ in range(rng.randint(0, 3)):
            length = rng.choice([5, 9])
            media.append(image(position, length, b"%d" % length, bidirectional=True))
            position = media[-1].end + rng.choice([0, 2])
        fields = {"media": tuple(media), "priority": rng.randint(0, 2), "streamed": rng.random() < 0.3}
        sim.add([1] * (position + 1), rng.randint(1, 15), rng.choice([PLAIN, PLAIN, SCORING]), **fields)
        sim.step()
    sim.run()  # the device checks each chunk
