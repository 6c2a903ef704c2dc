"""A language model and grammars made of hashes, and what a request yields from them with no engine at all."""

import math
from concurrent.futures import Future
from functools import partial

import numpy as np

from crosswind.sampling_params import SamplingParams

VOCABULARY = 12
TOKENS = range(VOCABULARY)
PLAIN, SCORING = SamplingParams(), SamplingParams(prompt_logprobs=0)
LOOPING = SamplingParams(temperature=0)  # it mostly repeats three tokens, so that drafts are often right


def digests(token_ids, adapter=None):
    """For each token, a digest of the weights and of the sequence up to there."""
    chain = [int.from_bytes(adapter.digest, "little") if adapter else 0]
    for token_id in token_ids:
        chain.append(hash((chain[-1], token_id)))
    return chain[1:]


def draw(digest, position, request, allowed=TOKENS):
    """The favourite token, or the next after it that is allowed."""
    looping = not request.params.temperature and digest % 7
    favourite = hash((position % 3 if looping else digest, request.seed))
    return min(allowed, key=lambda token_id: (token_id - favourite) % VOCABULARY, default=0)


def score(digest):
    return -float(digest % 9973)


def likeliest(digest):
    """(logprob, token id) of every token, best first."""
    return sorted(((-(hash((digest, token_id)) % 1000003) / 1e5, token_id) for token_id in TOKENS), reverse=True)


def allowed_by(constraint, output):
    return [token_id for token_id in TOKENS if hash((constraint, token_id, *output)) % 5 or token_id == len(output) % 3]


def ban_by_length(prompt, output, logits):
    logits[(len(prompt) + 2 * len(output) + sum(output)) % (VOCABULARY - 3) + 3] = -math.inf
    return logits


class ToyGrammar:
    can_roll_back = True

    def __init__(self, constraint):
        self.constraint, self.output, self.is_preparing = constraint, [], False

    @property
    def is_slow(self):
        return self.constraint % 2 == 1 and len(self.output) % 4 != 3

    def advance(self, token_id):
        assert not self.is_preparing, "two threads use one grammar"
        allowed = token_id in allowed_by(self.constraint, self.output)
        self.output += [token_id] * allowed
        return allowed

    def rollback(self, count):
        del self.output[-count:]


class ToyGrammars:
    """A constraint is an integer, and an odd one has slow masks. No future is done until `finish_compiling`."""

    BROKEN, TOO_DEEP = -1, -2  # does not compile; cannot go past two tokens

    def __init__(self):
        self.compiling = []

    def start(self, request):
        self.compiling.append((request.constraint, Future()))
        return self.compiling[-1][1]

    def prepare(self, grammar, token_ids):
        assert all(map(grammar.advance, token_ids))
        grammar.is_preparing = True
        self.compiling.append((grammar, Future()))
        return self.compiling[-1][1]

    def finish_compiling(self):
        while self.compiling:
            constraint, future = self.compiling.pop()
            if isinstance(grammar := constraint, ToyGrammar):
                grammar.is_preparing = False
                future.set_result(grammar)
            elif constraint == self.BROKEN:
                future.set_exception(ValueError("a toy grammar is broken"))
            else:
                future.set_result(ToyGrammar(constraint))

    def fill(self, grammars, masks):
        masks[:, 0] = [sum(1 << token for token in allowed_by(each.constraint, each.output)) for each in grammars]
        too_deep = [each.constraint == self.TOO_DEEP and len(each.output) >= 2 for each in grammars]
        late = {row: partial(self.prepare, each, ()) for row, each in enumerate(grammars) if each.is_preparing}
        return {row: "a toy grammar is too deep" for row, stuck in enumerate(too_deep) if stuck} | late


def run_alone(request, max_model_len):
    """As (token id, logprob, finish reason). Of a beam search, only the prompt's scores."""
    prompt, output, results = request.prompt_token_ids, [], []
    chain = digests(prompt, request.adapter)
    if request.params.prompt_logprobs is not None:
        results = [(token_id, score(digest), None) for token_id, digest in zip(prompt[1:], chain, strict=False)]
    digest, limit = chain[-1], min(request.max_tokens, max_model_len - len(prompt))
    while not request.beams:
        logits = np.zeros(VOCABULARY)
        if ban_by_length in (request.params.logits_processors or ()):
            ban_by_length(prompt, output, logits)
        allowed = TOKENS if request.constraint is None else allowed_by(request.constraint, output)
        output.append(draw(digest, len(prompt) + len(output), request, [each for each in allowed if not logits[each]]))
        reason = "stop" if output[-1] in request.stop_token_ids else "length" if len(output) == limit else None
        results.append((output[-1], score(digest), reason))
        if reason:
            break
        digest = hash((digest, output[-1]))
    return results


def search_alone(request, max_model_len):
    """The token ids of a beam search's hypotheses, best first."""
    prompt, (width, penalty, early, *_) = request.prompt_token_ids, request.beams
    limit = min(request.max_tokens, max_model_len - len(prompt))
    beams, ended = [(0.0, [])], []
    for length in range(1, limit + 1):
        candidates = [
            (total + logprob, [*output, token_id])
            for total, output in beams
            for logprob, token_id in likeliest(digests(prompt + output, request.adapter)[-1])
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        for total, output in candidates[:width]:
            if output[-1] in request.stop_token_ids or length == limit:
                ended.append((total / length**penalty, output))
        ended = sorted(ended, key=lambda hypothesis: -hypothesis[0])[:width]
        beams = [candidate for candidate in candidates if candidate[1][-1] not in request.stop_token_ids][:width]
        hope = beams[0][0] / (limit if early == "never" and penalty > 0 else length) ** penalty
        if len(ended) == width and (early is True or hope <= ended[-1][0]):
            break
    return [output for _, output in ended]
