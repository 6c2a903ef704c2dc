"""The progress bar of `LLM.generate`."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from crosswind.llm.engine_thread import IndexedOutput
from crosswind.outputs import RequestOutput

ShowProgress = bool | Callable[..., Any]

SPEED_UPDATE_SECONDS = 0.05  # tqdm draws no more often than every 0.1 s


def with_progress(results: Iterable[IndexedOutput], total: int, use_tqdm: ShowProgress) -> Iterator[IndexedOutput]:
    """`use_tqdm` may be a replacement for `tqdm`, such as a partial of it."""
    from tqdm.auto import tqdm  # in a notebook this imports the widgets, which is slow

    make_bar: Callable[..., Any] = use_tqdm if callable(use_tqdm) else _without_monitor(tqdm)
    began, next_update, tokens_in, tokens_out = time.perf_counter(), 0.0, 0, 0
    with make_bar(total=total, desc="Processed prompts", dynamic_ncols=True, miniters=1) as bar:
        for done, (index, output) in enumerate(results, 1):
            if not isinstance(output, Exception):
                tokens_in += len(output.prompt_token_ids)
            if isinstance(output, RequestOutput):
                tokens_out += sum(len(choice.token_ids) for choice in output.outputs)
            seconds = time.perf_counter() - began
            if seconds >= next_update or done == total:
                speed = f"input {tokens_in / seconds:,.1f} tok/s, output {tokens_out / seconds:,.1f} tok/s"
                bar.set_postfix_str(speed, refresh=False)
                next_update = seconds + SPEED_UPDATE_SECONDS
            bar.update()
            yield index, output


def _without_monitor(tqdm: type) -> type:
    """tqdm's monitor is a thread that would outlive `LLM.close`, and with `miniters=1` it has nothing to do."""
    return type("tqdm", (tqdm,), {"monitor_interval": 0})
