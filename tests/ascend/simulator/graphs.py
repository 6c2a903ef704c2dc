"""Capture and replay for `torch.npu.NPUGraph`, under the rules that CANN documents.

A capture tapes each kernel with aliases of its tensors. They keep no memory alive, so the reuse of memory in a graph's
pool is torch-npu's own. A replay runs the tape, and stops at each external event until an update has recorded it.
"""

import collections
import contextlib
import functools
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch_npu
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map

from tests.ascend.simulator import device, trace
from tests.ascend.simulator.fused_ops import require

ATTENTION_OUT = "npu::npu_fused_infer_attention_score.out"
UPDATABLE = {"actual_seq_lengths", "actual_seq_lengths_kv"}

counts = collections.Counter()
"""How many "captures" and "replays" have finished."""


@dataclass
class Task:
    kernel: object
    args: tuple
    kwargs: dict
    results: list


@dataclass
class Tape:
    stream: object
    steps: list = field(default_factory=list)
    """Each is a `Task`, or an external event to wait for."""
    attention: list = field(default_factory=list)
    storages: dict = field(default_factory=dict)
    """A weak reference to the memory of each operand, by its address."""
    overwritten: dict = field(default_factory=dict)
    """A capture runs each kernel, to learn the shapes of its results. So it has to undo their writes."""
    replayed_on: object = None
    """The stream of a replay that may still be running."""
    may_update: bool = True


class State:
    capture = None
    in_kernel = False
    unfinished: ClassVar = collections.deque()
    """The rest of a replay that is waiting for an event."""
    to_update = None
    running: ClassVar = []
    """The tapes that have a `replayed_on`."""


def taped(name, kernel):
    """Wraps each of the simulator's kernels."""
    if name == ATTENTION_OUT:
        real_kernel = torch.library.get_kernel(name, "PrivateUse1")
        kernel = functools.partial(_attention_out, real_kernel)

    def launch(keys, *args, **kwargs):
        if State.in_kernel or not (State.capture or State.unfinished):
            return kernel(keys, *args, **kwargs)
        if State.capture:
            return _record(name, functools.partial(kernel, keys), args, kwargs)
        require(State.to_update and name == ATTENTION_OUT, f"{name} follows a replay that hangs for lack of an update")
        task = next(State.to_update)
        changed = {key for key, value in kwargs.items() if _identity(value) != _identity(task.kwargs.get(key))}
        require(changed <= UPDATABLE, f"an update of {changed - UPDATABLE} may need other kernels than were captured")
        task.kwargs |= {key: kwargs[key] for key in changed}
        with _in_kernel():
            return real_kernel.call_boxed(keys, *args, **kwargs)

    return launch


def _attention_out(real_kernel, keys, *args, out, workspace=None, **kwargs):
    real_kernel.call_boxed(keys, *args, out=out, workspace=workspace, **kwargs)
    result, _ = torch.ops.npu.npu_fused_infer_attention_score(*args, **kwargs)
    require(out[0].shape == result.shape, "the output must have the result's shape")
    device.on_host(out[0]).copy_(device.on_host(result))
    return tuple(out)


def _record(name, kernel, args, kwargs):
    tape = State.capture
    require(torch.npu.current_stream() == tape.stream, f"{name} was launched on another stream than the capture's")
    with _in_kernel():
        for tensor in _tensors((args, kwargs)):
            if tensor.is_npu or tensor.ndim:  # a host scalar is passed by value
                require(tensor.is_npu or tensor.is_pinned(), f"{name} got host memory that is not pinned")
                tape.storages[tensor.untyped_storage().data_ptr()] = StorageWeakRef(tensor.untyped_storage())
        for tensor in _written(name, args, kwargs):
            if (key := _identity(tensor)) not in tape.overwritten:
                tape.overwritten[key] = device.on_host(tensor), device.on_host(tensor).clone()
        results = kernel(*args, **kwargs)
        task = Task(kernel, *tree_map(_alias, (args, kwargs)), list(map(device.on_host, _tensors(results))))
        operands = set(map(_identity, _tensors((args, kwargs))))
        for tensor in _tensors(results):
            if _identity(tensor) not in operands:
                tape.overwritten.setdefault(_identity(tensor), (device.on_host(tensor), None))
    tape.steps.append(task)
    if name == ATTENTION_OUT:
        tape.attention.append(task)
    return results


def _resume():
    with _in_kernel(), trace.paused():
        while State.unfinished:
            step = State.unfinished[0]
            if isinstance(step, Task):
                State.unfinished.popleft()
                try:
                    results = step.kernel(*step.args, **step.kwargs)
                except BaseException:
                    State.unfinished.clear()
                    raise
                for target, result in zip(step.results, _tensors(results), strict=True):
                    if target.data_ptr() != result.data_ptr():
                        target.copy_(device.on_host(result))
            elif vars(step).pop("is_recorded", False):
                State.unfinished.popleft()
            else:
                return
    counts["replays"] += 1


@contextlib.contextmanager
def _in_kernel():
    State.in_kernel = True
    try:
        yield
    finally:
        State.in_kernel = False


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _written(name, args, kwargs):
    schema = torch._C._get_schema(*name.partition(".")[::2])
    given = {argument.name: value for argument, value in zip(schema.arguments, args, strict=False)} | kwargs
    return _tensors([given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write])


def _alias(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_npu:
        return torch_npu._C._weak_ref_tensor(value)
    return device.on_host(value) if value.ndim else value.clone()


def _identity(value):
    if isinstance(value, torch.Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return list(map(_identity, value)) if isinstance(value, list) else value


# These replace torch-npu's methods of the same name, which they get as `real`.


def capture_begin(real, graph, *args, **kwargs):
    real(graph, *args, **kwargs)
    graph.tape = State.capture = Tape(torch.npu.current_stream())
    graph.recording = contextlib.ExitStack()
    graph.trace = graph.recording.enter_context(trace.recording())


def capture_end(real, graph):
    tape, State.capture = State.capture, None
    graph.recording.close()
    real(graph)
    for tensor, before in reversed(tape.overwritten.values()):
        if before is None:  # a result, which no kernel has computed yet
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        else:
            tensor.copy_(before)
    tape.overwritten.clear()
    pool = [each for each in torch.npu.memory_snapshot() if each["segment_pool_id"] == graph.pool()]
    for address in list(tape.storages):
        if any(0 <= address - each["address"] < each["total_size"] for each in pool) or not address:
            del tape.storages[address]
    require(not graph.trace.waits, f"a capture may not wait for the device, as {graph.trace.waits} would")
    counts["captures"] += 1


def replay(real, graph):
    tape = graph.tape
    require(not State.unfinished, "the previous replay hangs for lack of an update")
    require(not any(each.expired() for each in tape.storages.values()), "memory that the graph uses has been freed")
    real(graph)
    tape.may_update, tape.replayed_on = tape.replayed_on is None, torch.npu.current_stream()
    State.running.append(tape)
    State.unfinished.extend(tape.steps)
    _resume()


def update(real, graph, cpu_update_input):
    """torch-npu ignores a key that the call does not have, and the replay would use the captured lengths."""
    known = {key for task in graph.tape.attention for key in task.kwargs}
    unknown = {key for each in cpu_update_input for key in each} - known
    require(not unknown, f"the captured calls have no argument {unknown}")
    require(graph.tape.may_update, "the update may reach the previous replay, because nothing has waited for that")
    State.to_update = iter(graph.tape.attention)
    try:
        real(graph, cpu_update_input)
    finally:
        State.to_update = None


def wait(real, event, stream=None):
    real(event, stream)
    State.capture.steps.append(event)


def record(real, event, stream=None):
    real(event, stream)
    event.is_recorded = True
    if State.unfinished:
        _resume()


def wait_stream(real, stream, other):
    if stream == torch_npu.npu.graphs._GraphDispatchMode.update_stream:
        _finish_replays(other)
    real(stream, other)


def synchronize(real, waited=None):
    _finish_replays(waited)
    real(waited)


def query(real, waited):
    require(not State.capture, "a capture may not query a stream or an event")
    return real(waited)


def _finish_replays(waited):
    """A stream or the device covers its replays. An event may be older than they are."""
    require(not State.unfinished, "this waits for a replay that hangs for lack of an update")
    for tape in State.running:
        if not isinstance(waited, torch.npu.Event | torch.npu.Stream) or waited == tape.replayed_on:
            tape.replayed_on = None
    State.running = [tape for tape in State.running if tape.replayed_on]


def install():
    npu = torch_npu.npu
    for owner, methods in {
        npu.NPUGraph: (capture_begin, capture_end, replay, update),
        npu.ExternalEvent: (wait, record),
        npu.Stream: (wait_stream, synchronize, query),
        npu.Event: (synchronize, query),
    }.items():
        for method in methods:
            setattr(owner, method.__name__, _replacing(getattr(owner, method.__name__), method))
    npu.synchronize = _replacing(npu.synchronize, synchronize)


def _replacing(real, replacement):
    return lambda *args, **kwargs: replacement(real, *args, **kwargs)
