import json

import pytest

from crosswind import StructuredOutputsParams
from crosswind.entrypoints.batch.json_text import from_json
from crosswind.entrypoints.batch.prompts import PromptBuilder
from crosswind.errors import InputError

HI = [{"role": "user", "content": "Hi"}]
BRIEF = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("settings", "cells", "prompt"),
    [
        ({}, {"Prompt": "Hi"}, "Hi"),
        ({}, {"prompt": None, "messages": HI}, HI),
        ({}, {"prompt": "", "messages": json.dumps(HI)}, HI),
        ({}, {"prompt": float("nan"), "messages": str(HI)}, HI),
        ({"column": "chat"}, {"prompt": "no", "chat": HI}, HI),
        ({"chat": True}, {"prompt": "Hi"}, HI),
        ({"system": "Be brief."}, {"prompt": "Hi"}, [BRIEF, *HI]),
        ({"system": "Other."}, {"messages": [BRIEF, *HI]}, [BRIEF, *HI]),
        ({"template": "{{{a.b}}} {the text} {0}"}, {"a.b": 1, "The_Text": "{x}", "0": ["é"]}, '{1} {x} ["é"]'),
    ],
)
def test_a_row_gives_its_prompt(settings, cells, prompt):
    assert PromptBuilder(**settings).build(cells) == prompt


@pytest.mark.parametrize(
    ("settings", "cells", "cause"),
    [
        ({}, {"prompt": "a", "messages": HI}, "both"),
        ({}, {"prompt": ""}, "empty"),
        ({}, {"prompt": 7}, "must be a text"),
        ({}, {"messages": "Hi"}, "must be a list"),
        ({"template": "{text}"}, {"txt": "a"}, "no 'text', only 'txt'"),
        ({"template": "{text}"}, {"text": float("nan")}, "'text' is empty"),
    ],
)
def test_a_row_that_gives_none_says_why(settings, cells, cause):
    with pytest.raises(InputError, match=cause):
        PromptBuilder(**settings).build(cells)


@pytest.mark.parametrize("template", ["{}", "{text", "none", 'As {"a": 1}: {text}', "{text!r}"])
def test_a_faulty_template_is_refused_with_the_remedy(template):
    with pytest.raises(ValueError, match="Write a column as"):
        PromptBuilder(template=template)


def test_sampling_fields_are_read_from_text_too():
    cells = {"Max Tokens": "5", "top_p": "0,5", "min_p": ".1", "ignore_eos": "TRUE", "stop": "7", "top_k": "", "n": "3"}
    fields = {"max_tokens": 5, "top_p": 0.5, "min_p": 0.1, "ignore_eos": True, "stop": ["7"]}
    assert PromptBuilder().sampling_fields(cells) == fields
    assert PromptBuilder().sampling_fields({"stop": '["A"]', "seed": "1,024"}) == {"stop": ["A"], "seed": "1,024"}
    assert PromptBuilder().sampling_fields({"max_tokens": "2.000", "top_p": "NaN"}) == {"max_tokens": "2.000"}


def test_sampling_fields_are_read_as_pandas_writes_them():
    cells = {"stop": str(["\n", "it's"]), "logit_bias": str({5: -1.0}), "seed": float("nan"), "bad_words": "['a' 'b']"}
    fields = {"stop": ["\n", "it's"], "logit_bias": {"5": -1.0}, "bad_words": ["['a' 'b']"]}
    assert PromptBuilder().sampling_fields(cells) == fields


@pytest.mark.parametrize(
    ("cells", "form"),
    [
        ({"Guided Choice": '["Yes", "No"]', "guided_json": ""}, {"choice": ["Yes", "No"]}),
        ({"guided_regex": "007"}, {"regex": "007"}),
        ({"guided_json": {"type": "object"}}, {"json": '{"type": "object"}'}),
        ({"structured_outputs": '{"regex": "A+"}'}, {"regex": "A+"}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
    ],
)
def test_a_row_gives_its_form_in_any_spelling_that_the_server_takes(cells, form):
    assert PromptBuilder().sampling_fields(cells) == {"structured_outputs": StructuredOutputsParams(**form)}


@pytest.mark.parametrize("cells", [{"guided_choice": "yes"}, {"guided_regex": "a", "guided_choice": ["a"]}])
def test_a_malformed_form_is_that_rows_error(cells):
    with pytest.raises(InputError, match="guided_choice"):
        PromptBuilder().sampling_fields(cells)


@pytest.mark.parametrize(("data_columns", "fields"), [(["temperature"], {"top_k": 5}), ([], {})])
def test_a_data_column_is_no_sampling_field(data_columns, fields):
    assert PromptBuilder(data_columns=data_columns).sampling_fields({"Temperature": "31", "top_k": 5}) == fields


def test_a_number_reaches_the_prompt_as_it_was_written():
    assert PromptBuilder(template="{a} {b}").build(from_json('{"a": 1.10, "b": [1e999]}')) == "1.10 [1e999]"


def test_a_column_that_goes_into_the_prompt_is_no_sampling_field():
    assert PromptBuilder(template="It is {Temperature}").sampling_fields({"temperature": "31", "seed": 1}) == {
        "seed": 1
    }
