"""Which ordinary ops CANN 9.1 runs on AICPU on an Atlas A2 or A3: correctly, slowly, and with no warning.

The facts are from the `op_api` folders of CANN's ops-math and ops-nn. An op that is not named here counts as fast.
"""

import math

import torch
from torch import bool as boolean
from torch import int8, int16, int32, int64, uint8

_INTEGERS = (uint8, int8, int16, int32, int64)
_ALWAYS = "lshift rshift ilshift irshift bitwise_left_shift bitwise_right_shift inverse linalg_inv linalg_inv_ex"
_BY_DTYPE = {
    "bitwise_and bitwise_or bitwise_xor and or xor iand ior ixor": (uint8, int8),
    "add sub rsub mul floor_divide eq ne lt le gt ge where index index_put index_put_impl zero": (int16,),
    "abs clamp clamp_min clamp_max argmax": (uint8, int8, int16),
    "masked_fill fill": (uint8, int16),
    "masked_fill": (int64,),
    "cumsum": (boolean, *_INTEGERS),  # torch sums them all as int64
    "sort argsort topk": _INTEGERS,
    "scatter scatter_add": (boolean, int16, int64),
    "index_copy": (boolean, uint8, int8, int16),
    "gather": (boolean,),
}
_SLOW_DTYPES = {(op, dtype) for ops, dtypes in _BY_DTYPE.items() for op in ops.split() for dtype in dtypes}


def why_on_aicpu(name, args):
    """For a call of an aten op. None if it runs on the vector cores."""
    op = name.removeprefix("aten::").partition(".")[0].strip("_")
    if op in _ALWAYS.split():
        return op
    operand = args[1] if op == "where" and len(args) > 1 else args[0] if args else None
    if not isinstance(operand, torch.Tensor):
        return None
    if (op, operand.dtype) in _SLOW_DTYPES:
        return f"{op} on {operand.dtype}"
    if op in ("index", "index_put", "index_put_impl"):
        return _indexing(op, operand, args[1])
    if op == "gather":
        row_fits = operand.shape[args[1]] * operand.itemsize <= 95 << 10  # in half of a core's buffer
        if not row_fits and operand.nbytes > 3000 << 10 and args[2].numel() > 2000:
            return "gather of many values from long rows"
    return None


def _indexing(op, tensor, indices):
    given = [index for index in indices if index is not None]
    if len({index.shape for index in given}) > 1:
        return f"{op} with indices of different shapes"
    if any(index is None for index in indices[-len(given) :]):
        return f"{op} with indices of axes that are not neighbours"
    if op != "index" and tensor.dtype in (uint8, int64):
        count, trailing = given[0].numel(), math.prod(tensor.shape[len(indices) :])
        if count > 100 or trailing > 70 or tensor.numel() > 5_400_000:
            return f"{op} on {tensor.dtype}"
    return None
