#!/usr/bin/env bash
# Installs both plugins with pip, as a stranger would, and tests what was installed.
# Usage: plugins/run_tests.sh PYTHON, where PYTHON has Crosswind, pytest and mypy. Its environment is left as it is.
set -euo pipefail

main_python=${1:?Pass the python of the environment that has Crosswind.}
plugins=$(cd "$(dirname "$0")" && pwd)
venv=$plugins/../.venv-plugins
python=$venv/bin/python

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# The new environment sees the main one's packages, which saves a second copy of torch.
"$main_python" -m venv --clear "$venv"
echo "import site; site.addsitedir('$(site_packages "$main_python")')" > "$(site_packages "$python")/main.pth"
"$python" -m pip install --quiet --disable-pip-version-check "$plugins/template" "$plugins/jax"
"$python" -m crosswind backends

# The check of JAX is mostly XLA compiling on one core, so the rest runs beside it.
cd "$plugins/.."
"$python" -m pytest -q plugins/jax/tests -k test_conforms &
jax_check=$!
status=0
"$python" -m pytest -q plugins/template/tests || status=1
"$python" -m pytest -q plugins/jax/tests -k "not test_conforms" || status=1
"$python" -m mypy --cache-dir .mypy_cache/plugins plugins/*/crosswind_*/ || status=1
wait "$jax_check" || status=1
exit "$status"
