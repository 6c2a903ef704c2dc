"""Quantised weights on the NPU.

`packer` chooses a fused op for each weight, from `matrices` or `experts`. A weight that none of them takes is
dequantised for each product, by `lookup`.
"""

from crosswind_ascend.quantised.experts import FusedExperts
from crosswind_ascend.quantised.lookup import in_pieces
from crosswind_ascend.quantised.matrices import FusedMatrix
from crosswind_ascend.quantised.packer import Packer, Parts

__all__ = ["FusedExperts", "FusedMatrix", "Packer", "Parts", "in_pieces"]
