#!/usr/bin/env bash
# Serves a small model on http://127.0.0.1:8000: examples/start_server.sh [MODEL] [flags]
set -euo pipefail

exec crosswind serve "${1:-HuggingFaceTB/SmolLM2-135M-Instruct}" "${@:2}"
