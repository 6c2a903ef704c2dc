"""The engine on a device made of integers, which checks every step that it is given against the contract.

A slot of its cache holds a digest of the sequence up to that token, and the next token derives from the digest. So a
block that is stale, misplaced or overwritten is noticed by the first step that reads it.
"""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest

from crosswind.backend import Deferred, Executor, MediaItem, StepResult, TopLogprobs
from crosswind.engine.block_manager import BlockManager
from crosswind.engine.cache_config import CacheConfig
from crosswind.engine.engine import Engine
from crosswind.engine.messages import NewRequest
from crosswind.engine.pipeline import PipelineScheduler
from crosswind.engine.request import SharedPrompt
from crosswind.engine.scheduler import NAN_ERROR, Scheduler
from crosswind.engine.scheduler_config import SchedulerConfig
from crosswind.engine.speculation.decoder import SpeculativeDecoder
from crosswind.engine.speculation.draft_model import DraftModelProposer
from crosswind.engine.speculation.ngram import NgramProposer
from crosswind.sampling_params import SamplingParams
from tests.support.toy_model import (
    PLAIN,
    TOKENS,
    VOCABULARY,
    ToyGrammars,
    digests,
    draw,
    likeliest,
    run_alone,
    score,
    search_alone,
)

FAILURES = ("not numbers", "a toy", "A logits processor")  # those that are a request's own


def require(condition, message):
    """The engine would take an `AssertionError` for a failed step and carry on. This gets past it."""
    if not condition:
        pytest.fail(message)


def image(start, length, digest=b"a", bidirectional=False):
    return MediaItem(start, length, digest, {"pixels": digest}, bidirectional=bidirectional)


def embed(token_ids, media):
    """What the model reads. Under an image, that depends on the image and on the place in it."""
    inputs = list(token_ids)
    for item in media:
        for position in range(item.start, min(item.end, len(inputs))):
            inputs[position] = hash((*item.digest, position - item.start, inputs[position]))
    return inputs


@dataclass
class Row:
    seed: int
    prompt_length: int
    token_ids: list
    params: SamplingParams
    adapter_slot: int
    media: tuple
    tables: dict = field(default_factory=lambda: defaultdict(dict))  # by group, and then by index
    drafted_from: float = math.inf
    corrupted: bool = False
    num_sent_tokens: int = 0  # those that came from the host, which are all that the first stage of a pipeline has


class FakeExecutor:
    """It knows a request by its seed."""

    def __init__(self, config, cache_config, is_draft=False):
        self.config, self.block_size, self.is_draft = config, cache_config.block_size, is_draft
        self.cache_config, self.windows, self.state_group = cache_config, cache_config.windows, cache_config.state_group
        self._wipe()
        self.rows, self.adapters = {}, {}
        self.mistakes = lambda digest: 0  # where a draft model draws as if from another context
        self._unguided = None
        self.steps, self.seeds = [], []  # each step, and the seeds of its sequences
        self.waited_for = 0
        self.slots_read = set()  # (reader, writer) of each slot read
        self.nan_at = set()  # (seed, position) where the logits are NaN. Others that read its slots get NaN too.
        self.fail_in = None  # "submit" or "result", once
        self.lost = False

    def submit(self, step):
        self._maybe_fail("submit")
        require(not self._unguided, "a guided step is followed by another before it is guided")
        self._move_blocks(step)
        for new in step.admitted:
            require(0 <= new.row < self.config.max_num_seqs, "no such row")
            token_ids = list(new.token_ids)
            self.rows[new.row] = Row(new.seed, new.prompt_length, token_ids, new.params, new.adapter_slot, new.media)
            self.rows[new.row].num_sent_tokens = len(new.token_ids)
        for group, row, index, blocks in (*((0, *entry) for entry in step.new_blocks), *step.group_blocks):
            self.rows[row].tables[group].update(enumerate(blocks, index))
        for row, position, token_ids in step.new_tokens:
            require(
                self.rows[row].prompt_length <= position <= len(self.rows[row].token_ids)
                or self.rows[row].params.logprobs,
                "tokens are misplaced",
            )
            self.rows[row].token_ids[position:] = token_ids
            self.rows[row].drafted_from = position
            self.rows[row].num_sent_tokens = position + len(token_ids)
        self._check_limits(step)
        self.steps.append(step)
        self.seeds.append([self.rows[row].seed for row in step.rows])
        logits, result = self._forward(step), StepResult([], [], {})
        if step.guided:
            self._unguided = logits, result
        else:
            self._sample(logits, {}, result)

        def wait():
            self.waited_for += 1
            self._maybe_fail("result")
            return result

        return Deferred(wait)

    mask_memory = Executor.mask_memory

    def guide(self, guidance):
        (logits, result), self._unguided = self._unguided, None
        scores = np.zeros((len(logits), VOCABULARY))
        if guidance.masks:
            indices, bits = guidance.masks
            require((np.diff(indices) > 0).all(), "masks are out of order")
            scores[indices] = np.where(bits >> np.arange(VOCABULARY) & 1, 0, -math.inf)
        for index, process in guidance.processors:
            process(scores[index])
        self._sample(logits, {index: np.flatnonzero(row == 0).tolist() for index, row in enumerate(scores)}, result)

    def load_adapter(self, slot, adapter):
        self.adapters[slot] = adapter

    def close(self):
        pass

    def check(self):
        if self.lost:
            raise RuntimeError("the device fell off the bus")

    def _maybe_fail(self, call):
        if self.fail_in == call:
            self.fail_in = None
            self._wipe()
            self.rows.clear()
            self._unguided = None
            raise RuntimeError("injected")

    def _wipe(self):
        sizes = self.cache_config
        self.cache = [[None] * self.block_size for _ in range(sizes.num_blocks)]  # of (digest, group, writer's seed)
        self.host = [None] * sizes.num_host_blocks
        self.states = [[None] for _ in range(sizes.num_states)]  # of (digest, the seeds of all its writers)
        self.host_states = [None] * sizes.num_host_states

    def _move_blocks(self, step):
        for origin, target, pairs in (
            (self.cache, self.host, step.swap_out),
            (self.host, self.cache, step.swap_in),
            (self.cache, self.cache, step.copies),
            (self.states, self.host_states, step.state_swap_out),
            (self.host_states, self.states, step.state_swap_in),
            (self.states, self.states, step.state_snapshots),
            (self.states, self.states, step.state_copies),
        ):
            # A device moves all the blocks of one kind of move at once, in no order.
            destinations = {destination for _, destination in pairs}
            require(len(destinations) == len(pairs), "two blocks move to one place")
            require(origin is not target or destinations.isdisjoint(dict(pairs)), "a copy overwrites a source")
            for source, destination in pairs:
                require(origin[source] is not None, "a host block is read before it is written")
                target[destination] = origin[source].copy()

    def _check_limits(self, step):
        config, sequences = self.config, list(zip(step.rows, step.starts, step.q_lens, step.logit_counts, strict=True))
        require(0 < len(step.rows) == len(set(step.rows)), "a step is empty, or has a row twice")
        require(sum(step.q_lens) <= config.max_num_batched_tokens, "too many tokens")
        require(sum(step.logit_counts) <= config.max_logit_rows, "too many rows of logits")
        may_cut = self.is_draft or (self.state_group is not None and config.paged_prefill)
        for row, start, count, logits in sequences:
            known = len(self.rows[row].token_ids)
            is_sent = start + count <= self.rows[row].num_sent_tokens
            require(is_sent or config.stages == 1 or self.is_draft, "the first stage lacks a token")
            require(count > 0 and 0 <= logits <= count, "a sequence computes nothing, or has too many logits")
            require(start + count <= min(known, config.max_model_len - 1), "a token does not exist, or is not needed")
            require(config.chunked_prefill or logits or may_cut, "a prompt is cut, though chunking is off")
            require(config.paged_prefill or start == 0 or count == 1, "several tokens follow cached ones")
            for item in self.rows[row].media:
                require(item.arrays or item.end <= start, "an image's tokens are computed without its pixels")
                is_cut = item.start < start + count < item.end
                require(not (is_cut and item.bidirectional), "a chunk ends inside an image that attends both ways")
        if not config.mixed_batches:
            prompts = {start == 0 or len(self.rows[row].token_ids) - start > 1 for row, start, _, _ in sequences}
            require(len(prompts) == 1, "prompts and decoding are mixed")

    def _forward(self, step):
        """Write the cache and read it. Returns (row, position, digest) for each row of logits."""
        rows = [self.rows[row] for row in step.rows]
        chains = [
            digests(embed(row.token_ids[: start + count], row.media), self.adapters.get(row.adapter_slot))
            for row, start, count in zip(rows, step.starts, step.q_lens, strict=True)
        ]
        written = set()
        for row, chain, start in zip(rows, chains, step.starts, strict=True):
            for group, position in itertools.product(range(len(self.windows)), range(start, len(chain))):
                block, offset = slot = self._slot(row, group, position)
                require(slot not in written, "two tokens are written to one slot")
                written.add(slot)
                self.cache[block][offset] = chain[position], group, row.seed
        if self.state_group is not None:
            require(len({row.tables[self.state_group][0] for row in rows}) == len(rows), "two sequences share a state")

        logits, nan_seeds = [], {seed for seed, _ in self.nan_at}
        drafts = step.draft_counts or [0] * len(rows)
        for row, chain, start, count, num_drafts in zip(
            rows, chains, step.starts, step.logit_counts, drafts, strict=True
        ):
            writers = self._attend(row, chain, start) | self._recur(row, chain, start, num_drafts)
            self.slots_read.update((row.seed, writer) for writer in writers)
            row.corrupted = not nan_seeds.isdisjoint(writers - {row.seed})
            logits += [(row, last + 1, chain[last]) for last in range(len(chain) - count, len(chain))]
        return logits

    def _attend(self, row, chain, start):
        """Read every slot that a new token sees, and return the seeds of their writers."""
        writers, size = set(), self.block_size
        for group, window in enumerate(self.windows):
            first, table = max(start + 1 - window, 0) if window else 0, row.tables[group]
            indices = range(first // size, (len(chain) - 1) // size + 1)
            require(table.keys() >= set(indices), "a block table has a gap")
            slots = [slot for index in indices for slot in self.cache[table[index]]][first % size :][
                : len(chain) - first
            ]
            expected = [(digest, group) for digest in chain[first:]]
            require([slot and slot[:2] for slot in slots] == expected, f"request {row.seed} reads a wrong slot")
            writers.update(slot[2] for slot in slots)
        return writers

    def _recur(self, row, chain, start, num_drafts):
        """The state must stand exactly at `start`. It moves on past all tokens but the drafts."""
        if self.state_group is None:
            return set()
        state, writers = self.states[row.tables[self.state_group][0]], {row.seed}
        require(start + num_drafts < len(chain), "all of a sequence's tokens are drafts")
        if start:
            require(state[0] and state[0][0] == chain[start - 1], f"request {row.seed} has a wrong state")
            writers |= state[0][1]
        state[0] = chain[-1 - num_drafts], writers
        return writers

    def _sample(self, logits, allowed, result):
        drafts = {}  # by row: they stand in it until the first that is not what was drawn
        for index, (row, position, digest) in enumerate(logits):
            if position < row.prompt_length:
                token_id = row.token_ids[position]
                result.top[index] = TopLogprobs(position, [], [])
            else:
                token_id = draw(digest + self.mistakes(digest), position, row, allowed.get(index, TOKENS))
                if position < len(row.token_ids):
                    require(position >= row.drafted_from, "a token is drawn twice")
                if position <= len(row.token_ids) and drafts.get(id(row), True):
                    drafts[id(row)] = row.token_ids[position : position + 1] == [token_id]
                    if not drafts[id(row)]:
                        row.token_ids[position:] = [token_id]
                if row.params.logprobs is not None:
                    logprobs, token_ids = zip(*likeliest(digest)[: row.params.logprobs], strict=True)
                    result.top[index] = TopLogprobs(position, list(token_ids), list(logprobs))
            result.token_ids.append(token_id)
            result.logprobs.append(math.nan if row.corrupted or (row.seed, position) in self.nan_at else score(digest))
        for row, _, _ in logits:
            row.drafted_from = math.inf

    def _slot(self, row, group, position):
        index, offset = divmod(position, self.block_size)
        require(index in row.tables[group], "a token has no block")
        return row.tables[group][index], offset


class Simulation:
    """An engine on a `FakeExecutor`, with a record of all that it reports. A request's seed is its id."""

    def __init__(
        self,
        block_size=4,
        blocks=64,
        host_blocks=0,
        in_flight=1,
        drafts=None,
        max_tokens=256,
        windows=(None,),
        states=0,
        host_states=0,
        **config,
    ):
        """`drafts` is "ngram" or "model". `max_tokens` is short for `max_num_batched_tokens`."""
        defaults = {"max_model_len": blocks * block_size, "max_num_seqs": 8, "max_logit_rows": 256}
        self.config = SchedulerConfig(max_num_batched_tokens=max_tokens, **defaults | config)
        state_group = len(windows) if states else None
        cache = CacheConfig(block_size, blocks, host_blocks, windows, max_tokens, state_group, states, host_states)
        self.device = FakeExecutor(self.config, cache)
        self.scheduler = (Scheduler if self.config.stages == 1 else PipelineScheduler)(self.config, BlockManager(cache))
        self.draft_device = FakeExecutor(self.config, CacheConfig(block_size, blocks), is_draft=True)
        self.draft_device.mistakes = lambda digest: 0 if digest % 6 else 1
        proposers = {"ngram": NgramProposer(1, 3), "model": DraftModelProposer(self.draft_device, 0.05, self.scheduler)}
        callbacks = [SpeculativeDecoder(proposers[drafts], self.scheduler, 4, max_batch_size=8)] if drafts else []
        info = SimpleNamespace(vocab_size=VOCABULARY)
        self.engine = Engine(info, self.scheduler, self.device, in_flight, max_adapters=2, callbacks=callbacks)
        self.grammars = self.engine.grammars = ToyGrammars()
        self.requests = []
        self.hypotheses = {}
        self.results = defaultdict(list)
        self.cached_tokens = {}  # by id, in the order of starting
        self.endings = {}  # by id, in the order of ending: a finish reason, "aborted", or why it failed

    def add(self, prompt, max_tokens=4, params=PLAIN, **fields):
        request_id = len(self.requests)
        self.requests.append(NewRequest(request_id, list(prompt), params, request_id, max_tokens, **fields))
        self.engine.add(self.requests[-1])
        return request_id

    def abort(self, request_id):
        self.engine.abort([request_id])
        self.endings.setdefault(request_id, "aborted")

    def step(self):
        was_busy, waited_for, to_fail = self.engine.busy, self.device.waited_for, self.device.fail_in
        outputs = self.engine.step()
        failed_now = to_fail and not self.device.fail_in
        excused = failed_now or outputs.failed or self.grammars.compiling
        assert not was_busy or excused or self.device.waited_for > waited_for, "the engine spins"
        for started in outputs.started:
            assert started.request_id not in self.cached_tokens
            self.cached_tokens[started.request_id] = started.num_cached_tokens
        for token in outputs.tokens:
            assert token.request_id in self.cached_tokens and token.request_id not in self.endings
            results, request = self.results[token.request_id], self.requests[token.request_id]
            results.append((token.token_id, token.logprob, token.finish_reason))
            scored = request.params.prompt_logprobs is not None and len(results) < len(request.prompt_token_ids)
            if scored or request.params.logprobs is None:
                assert token.top == (TopLogprobs(len(results), [], []) if scored else None)
            else:
                assert token.top.rank == len(results) + (len(request.prompt_token_ids) - 1) * (
                    request.params.prompt_logprobs is None
                )
            if token.finish_reason:
                self.endings[token.request_id] = token.finish_reason
        for request_id, hypotheses in outputs.beam_results:
            assert request_id in self.cached_tokens and request_id not in self.endings
            self.hypotheses[request_id] = [[token.token_id for token in tokens] for tokens, _ in hypotheses]
            self.endings[request_id] = "stop"
        for request_id, reason, _ in outputs.failed:
            assert request_id >= 0 and request_id not in self.endings
            assert any(own in reason for own in FAILURES) or (failed_now and "injected" in reason), reason
            assert reason != NAN_ERROR or request_id in dict(self.device.nan_at), "NaN is catching"
            self.endings[request_id] = reason
        self._audit_blocks()

    def run(self, max_steps=5000):
        """To the end, and then hold every request to what it would have yielded alone."""
        for _ in range(max_steps):
            if not self.engine.busy:
                break
            self.grammars.finish_compiling()
            self.step()
        assert not self.engine.busy, "a request starves"
        for request in self.requests:
            alone = replace(request, prompt_token_ids=embed(request.prompt_token_ids, self._salted_media(request)))
            expected, results = run_alone(alone, self.config.max_model_len), self.results[request.request_id]
            if request.params.prompt_logprobs is not None:  # these results name the prompt's ids, not its inputs
                for index, token_id in enumerate(request.prompt_token_ids[1:]):
                    expected[index] = token_id, *expected[index][1:]
            cut_short = self.endings[request.request_id] not in ("stop", "length")
            assert results == (expected[: len(results)] if cut_short else expected)
            if request.beams and not cut_short:
                assert self.hypotheses[request.request_id] == search_alone(alone, self.config.max_model_len)
        stats = self.engine.stats()
        assert (stats.running, stats.swapped, stats.waiting, stats.used_blocks, stats.used_host_blocks) == (0,) * 5
        assert (stats.used_states, stats.used_host_states) == (0, 0)

    def _salted_media(self, request):
        return SharedPrompt(request, self.config).media

    def _audit_blocks(self):
        manager = self.scheduler.block_manager
        assert manager.tables.keys() == set(self.scheduler.running)
        assert manager.swapped.keys() <= set(self.scheduler.waiting)
        assert set(manager.snapshot_plans.owners.values()) <= manager.tables.keys()
        tables = [table for each in (*manager.tables.values(), *manager.swapped.values()) for table in each]
        for pool in (manager.pool, manager.state_pool):
            held = Counter(block for table in tables if table.pool is pool for block in table.blocks[table.start :])
            assert pool.ref_counts == [held[block] for block in range(pool.size)]
            assert pool.num_free == pool.size - len(held)
            on_host = [block for table in tables if table.pool is pool for block in table.host_blocks]
            assert len(on_host) == len(set(on_host)) == pool.num_used_host
            # A hash that its block does not list would outlive the block's eviction.
            cached = {(block, each) for hashes in pool._hash_to_block.values() for each, block in hashes.items()}
            more = {(block, each) for block, hashes in pool._more_hashes.items() for each in hashes}
            assert cached == pool._block_to_hash.items() | more
