#!/usr/bin/env bash
# Installs both plugins with pip, as a stranger would, and tests what was installed.
# Usage: plugins/run_tests.sh PYTHON, where PYTHON has Crosswind, pytest and mypy. Its environment is left as it is.
set -euo pipefail

main_python=${1:?Pass the python of the environment that has Crosswind.}
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv-plugins
python=$venv/bin/python

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# The new environment sees the main one's packages, which saves a second copy of torch.
borrow="import site; site.addsitedir('$(site_packages "$main_python")')"
if ! grep -qsxF "$borrow" "$venv"/lib/*/site-packages/main.pth; then
    "$main_python" -m venv --clear "$venv"
    echo "$borrow" >"$(site_packages "$python")/main.pth"
fi

cd "$root"
# pip builds and installs a folder anew each time, and keeps JAX.
"$python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt \
    --constraint plugins/constraints.txt plugins/template plugins/jax
"$python" -m crosswind backends

# The check of JAX is mostly XLA compiling on one core, so the rest runs beside it. These flags halve that compiling,
# and the other tests run XLA as a user does.
export OMP_NUM_THREADS=1
XLA_FLAGS="--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1" \
    "$python" -m pytest -q plugins/jax/tests -k test_conforms &
jax_check=$!
status=0
"$python" -m pytest -q plugins/template/tests plugins/jax/tests \
    --deselect plugins/jax/tests/test_jax.py::test_conforms || status=1
"$python" -m mypy plugins/*/crosswind_*/ || status=1
wait "$jax_check" || status=1
exit "$status"
