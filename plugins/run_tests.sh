#!/usr/bin/env bash
# Installs the plugins with pip, as their users would, and tests what was installed: first the frozen ones, as they
# were written for the first release, and then each one in this folder that is new or differs from its frozen copy.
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
frozen=tests/compatibility/frozen/plugins
export OMP_NUM_THREADS=1
status=0

# pip builds and installs a folder again each time, in place of any package of the same name, and keeps JAX.
install() {
    "$python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt \
        --constraint plugins/constraints.txt "$@"
    "$python" -m crosswind backends
}

# The check of JAX is mostly XLA compiling on one core, so the other tests run beside it. These flags halve that
# compiling. The other tests run XLA as a user does.
start_jax_check() {
    XLA_FLAGS="--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1" \
        "$python" -m pytest -q "$1/tests" -k test_conforms &
}

run_tests() {
    "$python" -m pytest -q "$@" -k "not (test_jax and test_conforms)" || status=1
}

install "$frozen"/*/
start_jax_check "$frozen/jax"
run_tests "$frozen"/*/tests tests/compatibility/check_frozen_plugins.py
"$python" -m mypy plugins/*/crosswind_*/ plugins/vllm/vllm || status=1
wait $! || status=1

for project in plugins/*/pyproject.toml; do
    plugin=$(dirname "$project")
    diff -rq -x __pycache__ -x '.*_cache' "$plugin" "$frozen/$(basename "$plugin")" &>/dev/null && continue
    install "./$plugin"
    [[ $plugin != plugins/jax ]] || start_jax_check "$plugin"
    run_tests "$plugin/tests"
    [[ $plugin != plugins/jax ]] || wait $! || status=1
done
exit "$status"
