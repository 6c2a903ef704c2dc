#!/usr/bin/env bash
# Points lm-eval, schemathesis, openai-agents and LiteLLM, unchanged, at a real server.
#
#   tests/outside_tools/run.sh PYTHON [pytest options]
#
# PYTHON is the development environment's. The tools bring many packages and a pytest plugin, so they get an
# environment of their own, .venv-outside-tools, which borrows torch and the rest from that one.
set -euo pipefail

python=$(command -v "${1:?usage: tests/outside_tools/run.sh PYTHON [pytest options]}")
shift
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
root=$(cd "$(dirname "$0")/../.." && pwd)
venv=$root/.venv-outside-tools
requirements=$root/tests/outside_tools/requirements.txt
made_for="$packages $(cat "$requirements")"

if [[ $(cat "$venv/made-for" 2>/dev/null) != "$made_for" ]]; then
    "$python" -m venv --clear "$venv"
    own=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    echo "import site; site.addsitedir('$packages')" >"$own/development.pth"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --requirement "$requirements"
    echo "$made_for" >"$venv/made-for"
fi

cd "$root"
OUTSIDE_TOOLS=$venv/bin "$python" -m pytest -p no:cacheprovider "$@" tests/outside_tools/check_tools.py
