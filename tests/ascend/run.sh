#!/usr/bin/env bash
# Runs the Ascend tests on a simulated NPU: tests/ascend/run.sh PYTHON [pytest options]
#
# PYTHON is the development environment's. torch-npu breaks `import torch` wherever CANN is absent, so it gets an
# environment of its own, .venv-ascend, which borrows every other package from that one. Needs gcc and nm.
set -euo pipefail

python=$(command -v "${1:?usage: tests/ascend/run.sh PYTHON [pytest options]}")
shift
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
root=$(cd "$(dirname "$0")/../.." && pwd)
venv=$root/.venv-ascend
torch_npu=torch-npu==2.13.0

# torch-npu refuses any other torch, and a CUDA build of this one.
if [[ $("$python" -c 'import torch; print(torch.__version__)') != 2.13.*+cpu ]]; then
    echo "The simulated NPU is NOT tested: it needs the CPU build of torch 2.13 in the environment of $python." >&2
    [[ -z ${CI:-} ]]
    exit
fi

if [[ $(cat "$venv/made-for" 2>/dev/null) != "$packages $torch_npu" ]]; then
    "$python" -m venv --clear "$venv"
    own=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    echo "import site; site.addsitedir('$packages')" >"$own/development.pth"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$root/constraints.txt" \
        --no-deps "$torch_npu"
    echo "$packages $torch_npu" >"$venv/made-for"
fi

cd "$root"
"$venv/bin/python" tests/ascend/simulator/build.py "$venv/cann"
export LD_LIBRARY_PATH=$venv/cann PYTHONPATH=$root/tests/ascend/simulator/startup:$root
export TORCH_DEVICE_BACKEND_AUTOLOAD=0 TASK_QUEUE_ENABLE=0 OMP_NUM_THREADS=1
# The self-check of graphs runs anew, and its result stays out of the user's cache folder. Downloaded models stay in there.
export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface} XDG_CACHE_HOME=$venv/cache
rm -rf "$venv/cache"
unset ASCEND_LAUNCH_BLOCKING ASCEND_HOME_PATH ASCEND_RT_VISIBLE_DEVICES

# A process has one chip for life. The three run side by side, and their reports follow one another.
pytest=("$venv/bin/python" -m pytest -q -p no:cacheprovider "$@")
tests=tests/ascend/simulated
longest=$tests/test_native.py
SIMULATED_CHIP=Ascend310P3 "${pytest[@]}" $tests/test_mindie.py >"$venv/310p.log" 2>&1 &
on_310p=$!
SIMULATED_CHIP=Ascend910B3 "${pytest[@]}" $longest >"$venv/native.log" 2>&1 &
native=$!
status=0
SIMULATED_CHIP=Ascend910B3 "${pytest[@]}" $tests --ignore=$longest || status=$?
wait $on_310p || status=$?
wait $native || status=$?
tail -n +1 "$venv"/{310p,native}.log
exit $status
