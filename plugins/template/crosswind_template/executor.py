"""The PyTorch defaults with one op replaced. Replace more as your device gets kernels for them."""

from torch import Tensor
from torch.nn import functional

from crosswind.runtime import Norm, Ops, TorchExecutor, TorchModelRunner


class TemplateOps(Ops):
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if self.spec.layer_norm or self.spec.norm_offset:  # the second has float32 weights
            return super().norm(x, norm)
        return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps or self.spec.norm_eps)


class TemplateRunner(TorchModelRunner):
    ops_class = TemplateOps


class TemplateExecutor(TorchExecutor):
    runner_class = TemplateRunner
