"""A job's memory does not depend on how many rows there are."""

import itertools
from contextlib import closing

import pytest

from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.entrypoints.batch.columns import Columns
from crosswind.entrypoints.batch.layout import Defaults
from crosswind.entrypoints.batch.openai_files import OpenAIFiles
from crosswind.entrypoints.batch.prompting import Prompting
from crosswind.entrypoints.batch.rows import Row
from crosswind.entrypoints.openai.settings import Settings
from crosswind.llm.offline import LaunchedLLM

DEFAULTS = Defaults({"max_tokens": 1}, 0)
REQUEST = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}


@pytest.mark.slow
def test_an_endless_input_is_read_only_a_little_ahead_whether_its_rows_are_good_or_bad(model):
    layouts = {Columns(Prompting(), [], DEFAULTS): {"prompt": "a"}, OpenAIFiles(DEFAULTS, Settings()): REQUEST}
    config = EngineConfig(model, device="cpu", dtype="float32", num_gpu_blocks_override=64, max_num_seqs=4)
    with LaunchedLLM(prepare(config)) as llm:
        for layout, good in layouts.items():
            for cells in (good, {}):
                numbers = itertools.count()
                with closing(layout.answerer(llm)(Row(number, "", cells) for number in numbers)) as records:
                    assert {bool(record.get("error")) for record in itertools.islice(records, 500)} == {not cells}
                assert next(numbers) < 600
