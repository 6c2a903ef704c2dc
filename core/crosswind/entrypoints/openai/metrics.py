"""Prometheus metrics under vLLM's names, and the periodic throughput line in the log.

No code here runs once per token: totals are kept as plain numbers, and become metrics when they are scraped.
"""

import itertools
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter

import prometheus_client as prometheus
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from crosswind.engine.messages import EngineInfo
from crosswind.llm.commands import StepReport
from crosswind.llm.engine_client import EngineClient, Submission
from crosswind.llm.engine_process import EngineProcess
from crosswind.log import logger
from crosswind.text.reply import Reply

LOG_SECONDS = 10
SECONDS_BUCKETS = [round(digit * 10.0**power, 4) for power in range(-3, 4) for digit in (1, 1.5, 2, 2.5, 5, 7.5)]
COUNT_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a prompt's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of a sequence, as the engine made them.",
    "request_time_per_output_token_seconds": "A prompt's mean time for each token after the first.",
    "e2e_request_latency_seconds": "From a prompt's arrival to its end.",
    "request_queue_time_seconds": "From a prompt's arrival to its first step.",
    "request_inference_time_seconds": "From a prompt's first step to its end.",
    "request_prefill_time_seconds": "From a prompt's first step to its first token.",
    "request_decode_time_seconds": "From a prompt's first token to its end.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_prefill_kv_computed_tokens": "Tokens of a prompt that the prefix cache did not supply.",
    "request_generation_tokens": "Tokens in all the choices of a prompt.",
    "request_max_num_generation_tokens": "Tokens in the longest choice of a prompt.",
    "request_params_n": "A request's n.",
    "request_params_max_tokens": "A request's max_tokens.",
    "iteration_tokens_total": "A step's uncached prompt tokens and generated tokens.",
}


class _Histogram:
    """Unlike prometheus-client's, it can observe a value many times in one call."""

    def __init__(self, name: str) -> None:
        self.total = 0.0
        self._bounds = SECONDS_BUCKETS if name.endswith("_seconds") else COUNT_BUCKETS
        self._counts = [0] * (len(self._bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.total += value * times

    def buckets(self) -> list[tuple[str, int]]:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(names, itertools.accumulate(self._counts), strict=True))


class Metrics(Collector):
    """Not thread-safe: only the event loop calls it."""

    def __init__(self, client: EngineClient, model_name: str) -> None:
        self._engines = [_EngineMetrics(client, engine.index, model_name) for engine in client.engines]
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        for collector in (prometheus.ProcessCollector, prometheus.PlatformCollector, prometheus.GCCollector):
            collector(registry=self.registry)
        self.http_requests = prometheus.Counter(
            "http_requests", "HTTP requests answered.", ("handler", "method", "status"), registry=self.registry
        )
        self.http_seconds = prometheus.Histogram(
            "http_request_duration_seconds", "Time to answer.", ("handler", "method"), registry=self.registry
        )

    def begin(self, submission: Submission, start: int) -> None:
        """For its prompts from the index `start` on."""
        for reply in itertools.islice(submission.replies, start, None):
            self._engines[submission.engines[reply].index].begin(reply)

    def end(self, submission: Submission) -> None:
        for reply, engine in submission.engines.items():
            self._engines[engine.index].end(reply)

    def count_rejection(self) -> None:
        """A refused request reaches no engine, so it is counted under the first."""
        self._engines[0].rejections += 1

    def log_if_due(self) -> None:
        for index, engine in enumerate(self._engines):
            engine.log_if_due(f"Replica {index}: " if len(self._engines) > 1 else "")

    def collect(self) -> Iterator[Metric]:
        for family, *others in zip(*(engine.collect() for engine in self._engines), strict=True):
            family.samples += [sample for other in others for sample in other.samples]
            yield family


class _EngineMetrics:
    """Those with one value of the label `engine`. A replica's counters go on counting after it is restarted."""

    def __init__(self, client: EngineClient, index: int, model_name: str) -> None:
        self.rejections = 0
        self._client, self._index = client, index
        self._labels = {"engine": str(index), "model_name": model_name}
        self._histograms = {name: _Histogram(name) for name in HISTOGRAMS}
        self._finish_reasons = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self._open_replies: dict[Reply, bool] = {}  # True once its time to the first token has been observed
        self._last_token_time: dict[int, float | None] = {}  # by the engine's request id
        self._finished_tokens = self._iteration_tokens = self._generated_tokens = 0
        self._last_log = (time.monotonic(), 0, self._engine.stats)
        self._engine.on_report = self._on_step

    @property
    def _engine(self) -> EngineProcess:
        return self._client.engines[self._index]

    @property
    def _info(self) -> EngineInfo:
        return self._engine.info if self._engine.is_up else self._client.info

    def begin(self, reply: Reply) -> None:
        self._open_replies[reply] = False
        self._last_token_time |= {request.request_id: None for request in reply.prepared.requests}

    def end(self, reply: Reply) -> None:
        self._observe_first_token(reply)
        del self._open_replies[reply]
        for request in reply.prepared.requests:
            del self._last_token_time[request.request_id]
        for name, value in _request_observations(reply).items():
            self._histograms[name].observe(value)
        self._finish_reasons.update(finish_reasons([reply]))
        self._finished_tokens += count_tokens([reply])

    def log_if_due(self, prefix: str) -> None:
        then, tokens_then, before = self._last_log
        now, stats = time.monotonic(), self._engine.stats
        if now - then < LOG_SECONDS:
            return
        tokens = self._finished_tokens + count_tokens(self._open_replies)
        self._last_log = (now, tokens, stats)
        if stats.steps == before.steps and not self._open_replies:
            return
        queries, hits = stats.prefix_queries - before.prefix_queries, stats.prefix_hits - before.prefix_hits
        device_use, host_use = self._cache_usage()
        logger.info(
            f"{prefix}Prompt {queries / (now - then):,.1f} tok/s, "
            f"generation {(tokens - tokens_then) / (now - then):,.1f} tok/s. "
            f"Running {stats.running}, swapped {stats.swapped}, pending {stats.waiting}. "
            f"KV cache: device {device_use:.1%}, host {host_use:.1%}. Prefix hit rate {hits / (queries or 1):.1%}."
        )

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()
        for reply in self._open_replies:
            self._observe_first_token(reply)
        for name, histogram in self._histograms.items():
            family = HistogramMetricFamily(f"vllm:{name}", HISTOGRAMS[name], labels=list(self._labels))
            family.add_metric(list(self._labels.values()), histogram.buckets(), histogram.total)
            yield family

    def _gauges(self) -> Iterator[Metric]:
        stats, info = self._engine.stats, self._info
        device_use, host_use = self._cache_usage()
        waiting = stats.waiting + stats.swapped
        gauges = {
            "engine_up": (self._engine.is_up, "1, or 0 while this replica is being restarted."),
            "num_requests_running": (stats.running, "Sequences in the running batch."),
            "num_requests_waiting": (waiting, "Sequences that wait, swapped ones included."),
            "num_requests_swapped": (stats.swapped, "Sequences swapped to the host."),
            "kv_cache_usage_perc": (device_use, "The share of the KV cache in use, from 0 to 1."),
            "gpu_cache_usage_perc": (device_use, "The older name of kv_cache_usage_perc."),
            "cpu_cache_usage_perc": (host_use, "The share of the swap space in use, from 0 to 1."),
        }
        for name, (value, help) in gauges.items():
            yield self._metric(name, "gauge", help, [({}, value)])
        reasons = [({"reason": "capacity"}, waiting), ({"reason": "deferred"}, 0)]
        yield self._metric("num_requests_waiting_by_reason", "gauge", "The reason is always capacity.", reasons)
        yield self._metric("engine_sleep_state", "gauge", "The engine never sleeps.", [({"sleep_state": "awake"}, 1)])
        cache = {
            "block_size": info.block_size,
            "num_gpu_blocks": info.num_blocks,
            "num_cpu_blocks": info.num_host_blocks,
            "enable_prefix_caching": info.prefix_caching,
            "gpu_memory_utilization": self._client.config.gpu_memory_utilization,
        }
        yield self._metric("cache_config_info", "gauge", "The cache's settings.", [(cache, 1)])
        if self._client.config.enable_lora:
            help = "The adapters in use, as labels. The value is the time."
            yield self._metric("lora_requests_info", "gauge", help, [(self._adapters_in_use(), time.time())])

    def _adapters_in_use(self) -> dict[str, object]:
        """Gateways read these labels, to send a request where its adapter is loaded."""
        labels: dict[str, object] = {"max_lora": self._client.config.max_loras}
        for label, is_running in (("running_lora_adapters", True), ("waiting_lora_adapters", False)):
            replies = [reply for reply in self._open_replies if bool(reply.metrics.first_scheduled_time) == is_running]
            adapters = filter(None, (reply.prepared.lora_request for reply in replies))
            labels[label] = ",".join(sorted({adapter.lora_name for adapter in adapters}))
        return labels

    def _counters(self) -> Iterator[Metric]:
        stats = self._engine.stats
        counters = {
            "prompt_tokens": (stats.prefix_queries, "Prompt tokens received."),
            "prompt_tokens_cached": (stats.prefix_hits, "Prompt tokens that the prefix cache supplied."),
            "generation_tokens": (self._finished_tokens + count_tokens(self._open_replies), "Tokens generated."),
            "prefix_cache_queries": (stats.prefix_queries, "Tokens looked up in the prefix cache."),
            "prefix_cache_hits": (stats.prefix_hits, "Tokens found in the prefix cache."),
            "num_preemptions": (stats.preemptions, "Times that a sequence was preempted."),
            "spec_decode_num_drafts": (stats.drafts, "Times that a sequence had drafted tokens verified."),
            "spec_decode_num_draft_tokens": (stats.draft_tokens, "Tokens drafted."),
            "spec_decode_num_accepted_tokens": (stats.accepted_tokens, "Drafted tokens that were accepted."),
            "admission_rejections": (self.rejections, "Requests refused because the queue was full."),
        }
        for name, (value, help) in counters.items():
            yield self._metric(name, "counter", help, [({}, value)])
        finished = [({"finished_reason": reason}, count) for reason, count in self._finish_reasons.items()]
        yield self._metric("request_success", "counter", "Sequences ended.", finished)

    def _metric(self, name: str, kind: str, help: str, samples: Iterable[tuple[Mapping[str, object], float]]) -> Metric:
        """Each sample is a pair of extra labels and a value."""
        metric = Metric(f"vllm:{name}", help, kind)
        sample_name = f"{metric.name}_total" if kind == "counter" else metric.name
        for labels, value in samples:
            metric.add_sample(sample_name, self._labels | {key: str(label) for key, label in labels.items()}, value)
        return metric

    def _cache_usage(self) -> tuple[float, float]:
        """The fractions in use, on the device and on the host. A hybrid model is full when its blocks or states are."""
        stats, info = self._engine.stats, self._info
        device = stats.used_blocks / info.num_blocks, stats.used_states / (info.num_states or 1)
        host = (
            stats.used_host_blocks / (info.num_host_blocks or 1),
            stats.used_host_states / (info.num_host_states or 1),
        )
        return max(device), max(host)

    def _on_step(self, report: StepReport) -> None:
        before, self._generated_tokens = self._generated_tokens, report.stats.generated_tokens
        if report.stats.generated_tokens > before or report.outputs.embeddings:
            # As in vLLM, a prompt is counted whole, with the first step that has an output.
            total = report.stats.prefix_queries - report.stats.prefix_hits + report.stats.generated_tokens
            self._histograms["iteration_tokens_total"].observe(total - self._iteration_tokens)
            self._iteration_tokens = total
        request_ids = self._last_token_time.keys() & map(itemgetter(0), report.outputs.tokens)
        for then, count in Counter(map(self._last_token_time.get, request_ids)).items():  # usually one value
            if then is not None:
                self._histograms["inter_token_latency_seconds"].observe(report.time - then, count)
        self._last_token_time |= dict.fromkeys(request_ids, report.time)

    def _observe_first_token(self, reply: Reply) -> None:
        if reply.metrics.first_token_time and not self._open_replies[reply]:
            self._open_replies[reply] = True
            waited = reply.metrics.first_token_time - reply.metrics.arrival_time
            self._histograms["time_to_first_token_seconds"].observe(waited)


def count_tokens(replies: Iterable[Reply]) -> int:
    return sum(len(choice.token_ids) for reply in replies for choice in reply.choices)


def finish_reasons(replies: Iterable[Reply]) -> Iterator[str]:
    return ("error" if reply.error else str(choice.finish_reason) for reply in replies for choice in reply.choices)


def _request_observations(reply: Reply) -> dict[str, float]:
    """What one prompt adds to the histograms. Nothing, if it ended before its first token."""
    times, prepared = reply.metrics, reply.prepared
    scheduled, first, end = times.first_scheduled_time, times.first_token_time, times.finished_time
    if not (scheduled and first and end):
        return {}
    lengths = [len(choice.token_ids) for choice in reply.choices]
    values = {
        "e2e_request_latency_seconds": end - times.arrival_time,
        "request_queue_time_seconds": scheduled - times.arrival_time,
        "request_inference_time_seconds": end - scheduled,
        "request_prefill_time_seconds": first - scheduled,
        "request_decode_time_seconds": end - first,
        "request_prompt_tokens": len(prepared.prompt_token_ids),
        "request_prefill_kv_computed_tokens": len(prepared.prompt_token_ids) - reply.num_cached_tokens,
        "request_generation_tokens": sum(lengths),
        "request_max_num_generation_tokens": max(lengths),
        "request_params_n": prepared.params.n,
        "request_params_max_tokens": prepared.requests[0].max_tokens,
    }
    if max(lengths) > 1:
        values["request_time_per_output_token_seconds"] = (end - first) / (max(lengths) - 1)
    return values
