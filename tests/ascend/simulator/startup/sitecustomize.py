"""With this folder on PYTHONPATH, any process that imports torch_npu gets the simulated kernels right after."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from tests.ascend.simulator.device import install

        install()


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch_npu" else None
        if spec:
            spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
