#!/usr/bin/env bash
# Serve a model on an Ascend NPU: start_server.sh MODEL_PATH [options of crosswind serve]
# For example: ASCEND_RT_VISIBLE_DEVICES=2 start_server.sh /models/Qwen2.5-7B-Instruct --npu-runner mindie --port 8000
set -e

model=${1:?usage: start_server.sh MODEL_PATH [options of crosswind serve]}
shift
options=("$@")
set --  # a sourced script would take the options for its own

# CANN first. The other three are there only where MindIE is installed.
for part in ascend-toolkit nnal/atb atb-models mindie; do
    script=${ASCEND_ROOT:-/usr/local/Ascend}/$part/set_env.sh
    if [[ -f $script ]]; then
        source "$script" || echo "$script failed; going on without it." >&2
    fi
done

exec crosswind serve "$model" --device npu "${options[@]}"
