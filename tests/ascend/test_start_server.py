import os
import subprocess

import pytest

from tests.support.frozen import example_versions

pytestmark = pytest.mark.parametrize("script", example_versions("ascend/start_server.sh"))


def test_it_sets_up_cann_and_hands_its_arguments_to_crosswind_serve(script, tmp_path):
    (tmp_path / "ascend-toolkit").mkdir()
    (tmp_path / "ascend-toolkit" / "set_env.sh").write_text('export CANN="set up with $# arguments"')
    (tmp_path / "crosswind").write_text('#!/bin/sh\nprintf "%s\\n" "$CANN" "$@"')
    (tmp_path / "crosswind").chmod(0o755)
    env = os.environ | {"ASCEND_ROOT": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    lines = subprocess.check_output([script, "my model", "--port", "9"], env=env, text=True).splitlines()
    assert lines == ["set up with 0 arguments", "serve", "my model", "--device", "npu", "--port", "9"]


def test_without_a_model_it_prints_its_usage(script):
    done = subprocess.run([script], capture_output=True, text=True)
    assert done.returncode
    assert "MODEL_PATH" in done.stderr
