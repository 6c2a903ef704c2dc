"""On real Ray. Each test has a process of its own, since Ray reads its settings when it is imported."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.checkpoints import write_tiny
from tests.support.front_end import cpu_llm, greedy, small_tokenizer
from tests.support.frozen import example_versions
from tests.support.ranks import assert_only_loopback, descendants, ray_environment, wait_until_gone, workers

pytestmark = pytest.mark.slow
OPENING = """
import sys
sys.path.remove("")
import json
from crosswind import LLM, DeviceError, SamplingParams

def sharded():
    options = {"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 64, "skip_tokenizer_init": True}
    return LLM(sys.argv[1], tensor_parallel_size=2, distributed_executor_backend="ray", **options)

def tell(value):
    print("TOLD", json.dumps(value), flush=True)
    input()

def complete(llm):
    return llm.generate([[5, 6, 7]], SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].token_ids
"""
WITHOUT_RAY = """
llm = sharded()
tell(complete(llm))
llm.close()
tell("ray" in sys.modules)
"""
ON_TWO_NODES = """
import runpy
from crosswind.distributed.ray_cluster import private_settings

with private_settings() as home:
    import ray.cluster_utils

    cluster = ray.cluster_utils.Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
    try:
        sharded()  # it finds the running cluster
    except DeviceError as error:
        tell(str(error))
    ray.init(cluster.address, runtime_env={"env_vars": home})
    cluster.add_node()
    cluster.wait_for_nodes()
    llm = sharded()
    tell(complete(llm))
    try:
        complete(llm)
    except RuntimeError as error:
        llm.close()
        tell(str(error))
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
    tell("done")
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), small_tokenizer("byte-level")
    tokenizer.save_pretrained(folder)
    return write_tiny(folder, "llama", vocab_size=len(tokenizer), max_position_embeddings=64)


@pytest.fixture(scope="module")
def one_rank(model):
    with cpu_llm(model) as llm:
        tokens, text = llm.generate([[5, 6, 7], "the dog"], [greedy(), greedy(max_tokens=32)])
    return tokens.outputs[0].token_ids, text.outputs[0].text


class Script(subprocess.Popen):
    """It pauses after each thing that it tells, until the next is asked for."""

    def __init__(self, body, ray_folder, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        super().__init__([sys.executable, "-c", OPENING + body, *arguments], env=ray_environment(ray_folder), **pipes)
        self._paused = False

    def hear(self):
        if self._paused:
            print(file=self.stdin)
        self._paused = True
        return json.loads(next(line for line in self.stdout if "TOLD" in line).partition("TOLD")[2])

    def __exit__(self, *error):
        for process in descendants(self.pid) if self.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.kill()
        super().__exit__(*error)


def test_a_ray_that_crosswind_starts_keeps_to_loopback_and_ends_with_the_llm(model, one_rank, ray_folder, monkeypatch):
    Path(ray_folder, "torch.py").write_text("raise SystemExit('It was imported from the working directory.')")
    monkeypatch.chdir(ray_folder)
    with Script(WITHOUT_RAY, ray_folder, model) as script:
        assert script.hear() == one_rank[0]
        started = descendants(script.pid)
        assert len(workers(script.pid)) == 2 and "raylet" in [process.name() for process in started]
        assert_only_loopback(started)
        assert script.hear() is False
        wait_until_gone(started)


@pytest.mark.parametrize("example", example_versions("ray_data.py"))
def test_ranks_span_the_users_two_nodes_which_outlive_them_and_run_ray_data(
    example, model, one_rank, ray_folder, tmp_path
):
    source, output = tmp_path / "in.parquet", tmp_path / "out"
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["the dog", "a " * 100]}), source)
    with Script(ON_TWO_NODES, ray_folder, model, example, model, source, output, "--device=cpu") as script:
        assert "has 1 CPU in all, and 2 are needed" in script.hear()
        assert script.hear() == one_rank[0]
        started, ranks = descendants(script.pid), workers(script.pid)
        actors = [worker.parent() for worker in ranks]
        assert len({actor.ppid() for actor in actors}) == 2  # each node has a raylet
        assert_only_loopback(started)

        actors[1].kill()
        assert "has died" in script.hear()
        wait_until_gone(ranks + actors)
        assert script.hear() == "done"
    good, bad = sorted(pyarrow.parquet.read_table(output).to_pylist(), key=lambda row: row["error"])
    assert good == {"prompt": "the dog", "completion": one_rank[1], "error": ""} and "tokens" in bad["error"]
