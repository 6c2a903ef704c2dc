"""One captured function, and its replays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch_npu
from torch import Tensor

KV_LENGTHS = "actual_seq_lengths_kv"  # the attention op's keyword. torch-npu ignores an update under any other name


class UpdatableGraph:
    """The attention op takes its lengths as host lists, which a capture freezes.

    So torch-npu makes each captured attention call wait for an event. After a replay is launched, a second stream gives
    each call its new lengths, and then records that event. A replay that gets no update never ends.
    """

    def __init__(self, function: Callable[[], Tensor], pool: Any, stream: Any) -> None:
        """Capturing computes nothing. Graphs that share a `pool` must also share the `stream`."""
        self._stream = stream
        self._graph = graph = torch_npu.npu.NPUGraph()
        graph.auto_dispatch_capture = True
        # Not `torch.npu.graph`: if a capture fails, that leaves the thread on the wrong stream, and still recording.
        with torch_npu.npu.stream(stream), graph.graph_dispatch_mode:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._output = function()
            finally:
                graph.capture_end()

    def replay(self, kv_lengths: Sequence[list[int]]) -> Tensor:
        """Takes a list for each attention call. The result is valid until any graph of the pool is replayed."""
        updater = self._graph.graph_dispatch_mode
        # The previous replay may still be running, and must keep its own lengths. The host does not wait here.
        updater.update_stream.wait_stream(torch_npu.npu.current_stream())
        self._graph.replay()
        try:
            self._graph.update([{KV_LENGTHS: lengths} for lengths in kv_lengths])
        except BaseException:
            for call in updater.graph_dispatch_records:  # let the replay end, or the device would never answer again
                call.event.record(self._stream)
            raise
        return self._output
