"""Builds stand-ins for CANN's libraries, over which the real torch-npu wheel loads: `python build.py FOLDER`."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

LINKED = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb", "nnopbase")
LOOKED_UP = """
    aclDestroyAclOpExecutor aclSetCompileopt aclrtCtxSetSysParamOpt aclrtDestroyStreamForce aclrtGetLastError
    aclrtPeekAtLastError aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut aclrtSetOpWaitTimeout aclrtSetStreamFailureMode
    aclrtSetStreamOverflowSwitch aclrtSetSysParamOpt aclrtSynchronizeDevice aclrtSynchronizeDeviceWithTimeout
    aclrtSynchronizeStreamWithTimeout aclmdlRICaptureThreadExchangeMode
"""
ARGUMENT_KINDS = ("Tensor", "Scalar", "IntArray", "FloatArray", "BoolArray", "TensorList", "ScalarList")


def returning(value, names):
    return "".join(f"long {name}(void) {{ return {value}; }}\n" for name in sorted(names))


def reporting(names):
    """Stubs that tell trace.py of each call."""
    return "long report(const char *);\n" + returning("report(__func__)", names)


def compile_library(folder, name, source, *flags):
    command = ["gcc", "-shared", "-fPIC", "-o", folder / f"lib{name}.so", "-x", "c", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)


def build(folder):
    wheel = Path(importlib.util.find_spec("torch_npu").origin).parent
    folder.mkdir(parents=True, exist_ok=True)

    runtime = "".join(Path(__file__).with_name(name).read_text() for name in ("cann.c", "graphs.c"))
    undefined = subprocess.check_output(["nm", "-D", "-u", *wheel.glob("*.so"), *wheel.glob("lib/*.so")], text=True)
    needed = {*re.findall(r" U ((?:acl|rt|Msprof)\w+)$", undefined, re.MULTILINE), *LOOKED_UP.split()}
    needed -= set(re.findall(r"\w+", runtime))
    waits = {name for name in needed if name.startswith("aclrtSynchronize")}
    compile_library(folder, "ascendcl", runtime + returning(0, needed - waits) + reporting(waits))
    links = f"-L{folder}", "-Wl,--no-as-needed", "-lascendcl"
    for name in LINKED:
        compile_library(folder, name, "", *links)

    # The kernels accept anything and compute nothing. device.py supplies the numbers.
    names = {name.decode() for name in re.findall(rb"aclnn\w+", (wheel / "lib/libtorch_npu.so").read_bytes())}
    kernels = {name.removesuffix("GetWorkspaceSize") for name in names}
    sizes = {f"{name}GetWorkspaceSize" for name in kernels}
    creators, destroyers = ({f"acl{verb}{kind}" for kind in ARGUMENT_KINDS} for verb in ("Create", "Destroy"))
    compile_library(
        folder, "opapi", reporting(kernels) + returning(0, sizes | destroyers) + returning(1, creators), *links
    )


if __name__ == "__main__":
    build(Path(sys.argv[1]))
