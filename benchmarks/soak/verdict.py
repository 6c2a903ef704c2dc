"""From a run's evidence to a finding for each check."""

import textwrap
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from benchmarks.soak.clients import EVERY_KIND, IMAGE_KINDS, LEAST_ROUNDS
from benchmarks.soak.evidence import Check, Evidence
from benchmarks.soak.server import LOAD

MOST_GROWTH_MIB = 16
LONGEST_PAUSE = 0.2
MOST_REQUEST_MIB = 256
COUNTERS = {
    "preemptions": "num_preemptions_total",
    "prefix hits": "prefix_cache_hits_total",
    "drafted tokens": "spec_decode_num_draft_tokens_total",
    "accepted drafts": "spec_decode_num_accepted_tokens_total",
    "aborted sequences": "request_success_total:abort",
}
FAILURE_COUNTERS = ("http_requests_total:5xx", "request_success_total:error")
JUDGED = [f"{kind} judged {on}" for kind in ("greedy tokens", "logprobs") for on in ("on the base", "with an adapter")]
WITH_IMAGES = [*IMAGE_KINDS, "greedy tokens judged with an image", "logprobs judged with an image"]
COMPLAINTS_SHOWN = 3
MIXED_CHECKS = (Check.BLOCKS, Check.MEMORY, Check.FORMS, Check.REFERENCE, Check.COVERAGE)
SCORING_CHECKS = (Check.BLOCKS, Check.REFERENCE, Check.COVERAGE)
HEAVY_CHECKS = (Check.PAUSES, Check.REQUEST_MEMORY)


class Finding(NamedTuple):
    check: Check
    complaints: list[str]

    @property
    def passed(self) -> bool:
        return not self.complaints


def judge(evidence: Evidence, mixed: bool = True, heavy: bool = True, scoring: bool = False) -> list[Finding]:
    """The checks of a part that did not run are left out."""
    complaints: dict[Check, list[str]] = {check: [] for check in Check}
    for fault, _ in evidence.faults:
        complaints[fault.check].append(str(fault))
    for check, complaint in (*(_audit(evidence) if mixed else ()), *_audit_impacts(evidence)):
        complaints[check].append(complaint)
    unchecked = {*(() if mixed else MIXED_CHECKS), *(() if heavy else HEAVY_CHECKS)}
    unchecked.difference_update(SCORING_CHECKS if scoring else ())
    return [Finding(check, found) for check, found in complaints.items() if found or check not in unchecked]


def report(evidence: Evidence, findings: list[Finding]) -> str:
    counts = ", ".join(f"{kind} {count:,}" for kind, count in _exercised(evidence).items())
    growth = ", ".join(f"{name} {size:+.1f} MiB" for name, size in _growth(evidence).items())
    lines = (
        [
            textwrap.fill(f"Exercised: {counts}.", 120),
            f"Memory: {growth or 'not measured'}. Farthest from transformers: {evidence.worst_gap:.1e}.",
        ]
        if evidence.idle_states
        else []
    )
    for finding in findings:
        lines.append(f"{'ok  ' if finding.passed else 'FAIL'} {finding.check.value}")
        lines += [f"       {complaint:.300}" for complaint in finding.complaints[:COMPLAINTS_SHOWN]]
    outcome = "PASSED" if all(finding.passed for finding in findings) else "FAILED"
    mixed = f"{evidence.requests:,} requests in {len(evidence.idle_states)} rounds"
    return "\n".join([*lines, f"{outcome} after {mixed}, and {len(evidence.impacts)} heavy requests."])


def _audit(evidence: Evidence) -> Iterator[tuple[Check, str]]:
    for number, state in enumerate(evidence.idle_states, 1):
        if held := {name: state.metrics[name] for name in LOAD if state.metrics[name]}:
            yield Check.BLOCKS, f"After round {number}, with no client left: {held}."
    for name in FAILURE_COUNTERS:  # these include the failures that no client stayed to see
        if count := _total(evidence, name):
            yield Check.SERVER_ERRORS, f"The server's own {name} is {count}."
    if len(evidence.idle_states) < LEAST_ROUNDS:
        yield Check.MEMORY, "There were too few rounds to tell."
    for name, size in _growth(evidence).items():
        if size > MOST_GROWTH_MIB:
            yield Check.MEMORY, f"The {name} grew by {size:.0f} MiB from the middle third of the run to the last."
    if missing := [kind for kind, count in _exercised(evidence).items() if not count]:
        yield Check.COVERAGE, f"Never seen: {', '.join(missing)}."


def _audit_impacts(evidence: Evidence) -> Iterator[tuple[Check, str]]:
    for impact in evidence.impacts:
        for client, seconds in impact.pauses.items():
            if seconds > LONGEST_PAUSE:
                yield Check.PAUSES, f"{impact.name}: {client} waited {seconds:.2f} s."
        if impact.memory_mib > MOST_REQUEST_MIB:
            yield Check.REQUEST_MEMORY, f"{impact.name}: {impact.memory_mib:,.0f} MiB beyond its answer."


def _growth(evidence: Evidence) -> dict[str, float]:
    """Caches fill in the first third. Medians pass over a single high reading."""
    idle_states, third = evidence.idle_states, len(evidence.idle_states) // 3
    if len(idle_states) < LEAST_ROUNDS:
        return {}
    sizes = {name: [state.memory[name] for state in idle_states] for name in idle_states[0].memory}
    return {name: median(each[-third:]) - median(each[-2 * third : -third]) for name, each in sizes.items()}


def _exercised(evidence: Evidence) -> dict[str, int]:
    counters = {kind: _total(evidence, name) for kind, name in COUNTERS.items()}
    kinds = (*EVERY_KIND, *JUDGED, *(WITH_IMAGES if evidence.has_images else ()))
    return counters | {kind: evidence.exercised[kind] for kind in kinds}


def _total(evidence: Evidence, counter: str) -> int:
    return int(evidence.idle_states[-1].metrics.get(counter, 0)) if evidence.idle_states else 0
