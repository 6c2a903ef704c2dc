"""Makes NPU tensors compute. Their memory is the host's, so each kernel runs on CPU tensors that alias it.

Allocation, views, streams and events stay torch-npu's own. An op that it lacks, and would quietly run on the CPU, is an
error here, as is a dtype that an Atlas A2 lacks, or a mix of CPU and NPU operands.
"""

import collections
import functools
import warnings
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tests.ascend.simulator import expert_ops, fused_ops, graphs, quantised_ops, trace
from tests.ascend.simulator.aicpu import why_on_aicpu
from tests.ascend.simulator.fused_ops import FLOATS, HALVES, INDICES, require

BODIES = fused_ops.BODIES | expert_ops.BODIES | quantised_ops.BODIES

calls = collections.Counter()
"""How often each of Huawei's fused ops has run."""

_STORAGE_OPS = {"contiguous", "is_pinned", "is_set_to", "_pin_memory", "record_stream", "_to_copy", "_lazy_clone"}
_STORAGE_OPS |= {"set_", "resize_", "resize_as_", "as_strided_"}
_INDEXING = {"aten::index.Tensor", "aten::index_put_", "aten::_index_put_impl_"}
_ACROSS_DEVICES = {"aten::copy_", *_INDEXING}
_NOT_KERNELS = ("format", "workspace", "infer_output", "int4pack", "_npu_dtype_cast")
_PRODUCTS = {"aten::mm", "aten::addmm", "aten::matmul"}
_SIZED_BY_DATA = ("aten::nonzero", "aten::masked_select", "aten::_unique", "aten::unique", "aten::bincount")
_ATTENTION = "aten::scaled_dot_product_attention"
_DTYPES = {*FLOATS, *INDICES, torch.int16, torch.int8, torch.uint8, torch.bool, torch.complex64}
_COMPOSITE = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "npu")}


def install():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    on_npu, on_cpu = set(registered("PrivateUse1")), set(registered("CPU"))
    composite = {name for key in _COMPOSITE for name in registered(key)}
    declared = {f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in torch._C._jit_get_all_schemas()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch remarks on every kernel that is replaced
        for name in (on_npu | (on_cpu - composite)) & declared:
            namespace, _, overload = name.partition("::")
            if name in BODIES:
                kernel = functools.partial(_run_fused, name, torch.library.get_kernel(name, "PrivateUse1"))
            elif namespace == "aten" and _computes(name) and name in on_npu:
                kernel = functools.partial(_run_aten, name, torch.library.get_kernel(name, "PrivateUse1"))
            elif namespace == "aten" and _computes(name):
                kernel = functools.partial(_refuse, name)
            elif f"npu::_{overload}" in BODIES:  # a public op that only calls its private twin
                continue
            elif name.startswith(("npu::npu_", "npu::_npu_")) and not any(part in name for part in _NOT_KERNELS):
                kernel = functools.partial(_refuse_fused, name)
            else:
                continue
            kernel = graphs.taped(name, kernel)
            _libraries[namespace].impl(overload, kernel, "PrivateUse1", with_keyset=True)
            if name == _ATTENTION:  # outside inference mode, torch-npu would go to a fused op that has no body here
                _libraries[namespace].impl(overload, kernel, "AutogradPrivateUse1", with_keyset=True)
    graphs.install()


def on_host(tensor):
    """A CPU tensor on the same memory."""
    storage, layout = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
    return _alias(storage.data_ptr(), storage.nbytes(), tensor.dtype, layout, torch.is_inference_mode_enabled())


@functools.lru_cache(4096)  # an alias owns no memory, and the allocator hands out the same addresses again and again
def _alias(address, size, dtype, layout, in_inference_mode):
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return torch.empty(0, dtype=dtype).set_(storage, *layout)


def to_npu(tensor):
    require(tensor.dtype in _DTYPES, f"this NPU has no {tensor.dtype}")
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="npu")
    on_host(result).copy_(tensor)
    return result


def _computes(name):
    base, _, overload = name.removeprefix("aten::").partition(".")
    results = torch._C._get_schema(f"aten::{base}", overload).returns
    is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
    return not (is_view or base in _STORAGE_OPS or "empty" in base)


@functools.cache
def _op(name):
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def _refuse(name, *args, **kwargs):
    require(False, f"torch-npu has no kernel for {name}, and would copy its operands to the CPU and back")


def _refuse_fused(name, *args, **kwargs):
    require(False, f"{name} is not simulated, and would leave its results unwritten")


def _run_fused(name, real_kernel, keys, *args, **kwargs):
    """Huawei's own wrapper goes first, so that its checks apply and it decides the results' shapes and dtypes."""
    calls[name.removeprefix("npu::")] += 1
    results = real_kernel.call_boxed(keys, *args, **kwargs)
    computed = _call_on_host(name, BODIES[name], args, kwargs) or []
    inferred = _infer_results(name, _shapes(args), _shapes(tuple(kwargs.items()))) or computed
    for value, result, meta in zip(computed, tree_leaves(results), inferred, strict=False):
        assert (result.shape, result.dtype) == (value.shape, value.dtype), f"{name} and its body disagree"
        assert (meta.shape, meta.dtype) == (value.shape, value.dtype), f"{name} and its meta kernel disagree"
        on_host(result).copy_(value)
    return results


class _Shape(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _shapes(value):
    if isinstance(value, (list, tuple)):
        return tuple(map(_shapes, value))
    return _Shape(value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


@functools.cache
def _infer_results(name, args, kwargs):
    """By the op's meta kernel, which checks some sizes that its wrapper does not."""

    def to_meta(value):
        if isinstance(value, _Shape):
            return torch.empty_strided(value.size, value.stride, dtype=value.dtype, device="meta")
        return [to_meta(member) for member in value] if isinstance(value, tuple) else value

    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
        return None
    if name == "npu::npu_top_k_top_p" and len(args) < 3:  # torch leaves out a k of None, and that kernel needs it
        return None
    return tree_leaves(_op(name)(*to_meta(args), **dict(to_meta(kwargs))))


def _trace_aten(name, real_kernel, keys, args, kwargs):
    """Runs torch-npu's own kernel, for the calls that it makes. What it writes has no meaning, and is undone."""
    if reason := why_on_aicpu(name, args):
        trace.current.on_aicpu.append(reason)
    has_mask = name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    if has_mask or name.startswith(_SIZED_BY_DATA):  # the kernel would wait for a size, which the stand-ins cannot give
        trace.current.waits.append(name)
        return
    if name == _ATTENTION:  # the kernel would go on to a fused op that has no body here
        trace.current.launches.append(name)
        return
    parameters, args, written = _op(name)._schema.arguments, list(args), []
    for index, (parameter, value) in enumerate(zip(parameters, args, strict=False)):
        if isinstance(value, (int, float)) and isinstance(parameter.type, torch.TensorType):
            args[index] = torch.tensor(value)  # as torch passes a number to a kernel
        elif isinstance(value, torch.Tensor) and value.is_npu and parameter.alias_info:
            written.append((on_host(value), on_host(value).clone()))
    real_kernel.call_boxed(keys, *args, **kwargs)
    for alias, before in written:
        alias.copy_(before)


def _product(op, *operands):
    """Sums in float32 either way. But for more than a few rows, a CPU is five times faster on widened operands."""
    dtype, *others = {operand.dtype for operand in operands}
    if others or dtype not in HALVES or min(map(len, operands)) <= 4:
        return op(*operands)
    return op(*(operand.float() for operand in operands)).to(dtype)


def _run_aten(name, real_kernel, keys, *args, **kwargs):
    op = _op(name)
    if trace.current:
        _trace_aten(name, real_kernel, keys, args, kwargs)
    if name in _PRODUCTS and not kwargs:
        return to_npu(_call_on_host(name, functools.partial(_product, op), args, kwargs))
    if "out" in kwargs and not kwargs["out"].numel():  # the op is to give it a size, which an alias cannot take
        out, grown = kwargs["out"], torch.empty(0, dtype=kwargs["out"].dtype)
        _call_on_host(name, functools.partial(op, out=grown), args, {k: v for k, v in kwargs.items() if k != "out"})
        on_host(out.resize_(grown.shape)).copy_(grown)
        return out
    originals = {}

    def back(result):
        if isinstance(result, (list, tuple)):
            return type(result)(map(back, result))
        if not isinstance(result, torch.Tensor):
            return result
        return originals[id(result)][1] if id(result) in originals and op._schema.is_mutable else to_npu(result)

    results = back(_call_on_host(name, op, args, kwargs, originals))
    originals.clear()  # `back` refers to itself, so the operands would live until the next garbage collection
    return results


def _call_on_host(name, function, args, kwargs, originals=None):
    def convert(value):
        if isinstance(value, (list, tuple)):
            return [convert(member) for member in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            return _host_generator(value.initial_seed())
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            require(not value.ndim or name in _ACROSS_DEVICES, f"{name} got a tensor on cpu")
        elif value.dtype not in _DTYPES:
            require(False, f"{name} got {value.dtype}, which this NPU lacks")
        alias = value if value.is_cpu else on_host(value)
        if originals is not None:
            originals[id(alias)] = alias, value
        return alias

    return function(*convert(args), **{key: convert(value) for key, value in kwargs.items()})


@functools.cache
def _host_generator(seed):
    return torch.Generator().manual_seed(seed)
