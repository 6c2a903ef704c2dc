"""A job's memory does not depend on how many rows there are."""

import itertools
from contextlib import closing

import pytest

from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.entrypoints.batch.columns import ColumnHandler
from crosswind.entrypoints.batch.handler import RowDefaults
from crosswind.entrypoints.batch.openai_requests import OpenAIHandler
from crosswind.entrypoints.batch.prompts import PromptBuilder
from crosswind.entrypoints.batch.rows import InputRow
from crosswind.llm.offline import InternalLLM

DEFAULTS = RowDefaults({"max_tokens": 1}, 0)
REQUEST = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}


@pytest.mark.slow
def test_an_endless_input_is_read_only_a_little_ahead_whether_its_rows_are_good_or_bad(model):
    handlers = {ColumnHandler(PromptBuilder(), [], DEFAULTS): {"prompt": "a"}, OpenAIHandler(DEFAULTS, {}): REQUEST}
    config = EngineConfig(model, device="cpu", dtype="float32", num_gpu_blocks_override=64, max_num_seqs=4)
    with InternalLLM(prepare(config)) as llm:
        for handler, good in handlers.items():
            for cells in (good, {}):
                numbers = itertools.count()
                with closing(handler.bind(llm)(InputRow(number, "", cells) for number in numbers)) as records:
                    assert {bool(record.get("error")) for record in itertools.islice(records, 500)} == {not cells}
                assert next(numbers) < 600
