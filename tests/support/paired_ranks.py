"""Two processes that run several models in turn, as two ranks. Starting workers for each model would take far longer.

Each process has its own engine. Both get the same requests, and so take the same steps.
"""

import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from torch import distributed

from crosswind.engine.startup import start
from crosswind.runtime import TorchExecutor
from tests.support.reference import decide, generate, ids, random_prompts

PROMPTS = random_prompts(5, 70, 23)
OPTIONS = {"dtype": "float32", "max_model_len": 128, "max_num_batched_tokens": 48, "num_gpu_blocks_override": 32}


def run_on_two_ranks(folders, scratch):
    """For each folder, the token ids and the logprobs that follow each of `PROMPTS`."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-m", __name__, str(rank), scratch, *folders] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads(Path(scratch, "0.json").read_text())


def main(rank, scratch, folders):
    store, results = distributed.FileStore(f"{scratch}/store", 2), []
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    for folder in folders:
        launch = decide(folder, model_impl="native", **OPTIONS)
        setup = replace(launch.setup, rank=rank, ranks=2)
        with closing(start(replace(launch, setup=setup, executor=TorchExecutor(setup, "cpu")))) as engine:
            results.append([(ids(tokens), [each.logprob for each in tokens]) for tokens in generate(engine, PROMPTS)])
    Path(scratch, f"{rank}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
