"""Tools that other people wrote, unchanged, against a real server. `run.sh` installs them and runs this."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.scoring import MS_MARCO
from tests.support.scripted import script, scripted_server, tool_call
from tests.support.server import CONFIG, Server

TOOLS = Path(os.environ["OUTSIDE_TOOLS"])
FLAGS = ("--device", "cpu", "--dtype", "float32", "--max-model-len", 64, "--max-n", 4)
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a river"], 0),
    ("Two plus two equals", ["five", "four", "twenty-two"], 1),
    ("Water freezes into", ["steam", "sand", "ice"], 2),
    ("The opposite of hot is", ["cold", "warm", "red"], 0),
    ("Seventeen times three is", ["41", "51", "61"], 1),
    ("The capital of Australia is", ["Sydney", "Melbourne", "Canberra"], 2),
    ("中国的首都是", ["北京", "上海", "巴黎"], 0),
    ("A spider's legs number", ["six", "eight", "four"], 1),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[answer]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
AGENT = """
import asyncio, json, sys
from agents import Agent, Runner, function_tool

asked = []

@function_tool
def tides(port: str) -> str:
    "The time of the next high tide."
    asked.append(port)
    return "12:00"

async def main():
    agent = Agent(name="Pilot", instructions="Be brief.", model="local", tools=[tides])
    whole, streamed = await Runner.run(agent, sys.argv[1]), Runner.run_streamed(agent, sys.argv[1])
    async for _ in streamed.stream_events():
        pass
    print(json.dumps([asked, whole.final_output, streamed.final_output]))

asyncio.run(main())
"""
RERANK = """
import json, sys
import litellm

litellm.telemetry = False
print(json.dumps(litellm.rerank(**json.loads(sys.argv[1])).results))
"""


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, SMOLLM2, *FLAGS) as server:
        yield server


@pytest.fixture
def quick_server(tmp_path):
    """One small random layer under the real tokenizer, since hundreds of the requests run to the context's end."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 49152}))
    with Server(tmp_path, tmp_path, "--tokenizer", SMOLLM2, "--load-format", "dummy", *FLAGS) as server:
        yield server


def evaluate(folder, back_end, arguments):
    """The scores, and for each task what the model gave for every question."""
    out = folder / back_end
    command = [TOOLS / "lm_eval", "--model", back_end, "--model_args", arguments, "--device", "cpu", "--log_samples"]
    command += ["--tasks", ",".join(TASKS), "--include_path", folder, "--output_path", out]
    subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")})
    results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]
    lines = {task: next(out.rglob(f"samples_{task}_*.jsonl")).read_text().splitlines() for task in TASKS}
    scores = results["choose"]["acc,none"], results["write"]["exact_match,none"]
    return scores, {task: [json.loads(line)["filtered_resps"] for line in lines[task]] for task in TASKS}


def test_lm_eval_scores_the_server_as_it_scores_transformers(server, tmp_path):
    rows = [dict(zip(("question", "choices", "answer"), row, strict=True)) for row in QUESTIONS]
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():  # JSON is YAML too
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "question"} | source | task))

    scores, ours = evaluate(tmp_path, "local-completions", f"model={SMOLLM2},base_url={server.url}/v1/completions")
    expected_scores, theirs = evaluate(tmp_path, "hf", f"pretrained={SMOLLM2},dtype=float32")
    assert scores == expected_scores and scores[0] > 0
    assert ours["write"] == theirs["write"]
    for mine, other in zip(ours["choose"], theirs["choose"], strict=True):
        assert [float(value) for value, _ in mine] == pytest.approx([float(value) for value, _ in other], abs=1e-3)


def test_schemathesis_finds_no_server_error(quick_server, tmp_path):
    server = quick_server
    command = [TOOLS / "schemathesis", "run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
    subprocess.run(
        [*command, "--max-examples", "30", "--seed", "0", "--request-timeout", "120"], check=True, cwd=tmp_path
    )
    assert server.metric("http_requests_total", status="5xx") == 0 and "Traceback" not in server.log
    for route in ("/v1/completions", "/v1/chat/completions"):
        assert server.metric("http_requests_total", handler=route, status="2xx") > 0


def run_client(program, argument, **variables):
    """The JSON that it prints last."""
    command = [TOOLS / "python", "-c", program, argument]
    printed = subprocess.run(command, check=True, env=os.environ | variables, stdout=subprocess.PIPE).stdout
    return json.loads(printed.splitlines()[-1])


def test_openai_agents_runs_a_tool_loop_at_its_defaults(tmp_path):
    asked = script("<think>Ask the table.</think>" + tool_call("tides", port="Bergen"), "High at noon.")
    with scripted_server(tmp_path) as server:
        variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": server.key}
        ports, *answers = run_client(AGENT, asked, OPENAI_AGENTS_DISABLE_TRACING="1", **variables)
        assert (ports, answers) == (["Bergen"] * 2, ["High at noon."] * 2)
        assert server.metric("http_requests_total", handler="/v1/responses", status="2xx") == 4


def test_litellm_reranks(tmp_path):
    documents = ["Cats sleep a lot.", "Paris is in France.", "France borders Spain."]
    fields = {"query": "Where is Paris?", "documents": documents, "top_n": 2}
    with Server(tmp_path, MS_MARCO, "--device", "cpu", key="key") as server:
        given = json.dumps(fields | {"model": f"hosted_vllm/{MS_MARCO}", "api_base": server.url, "api_key": "key"})
        results = run_client(RERANK, given, LITELLM_LOCAL_MODEL_COST_MAP="True")  # or it downloads a list of prices
        assert [result["index"] for result in results] == [1, 2]
        assert results == server.ask("/rerank", fields).json["results"]
