import pytest

from crosswind.entrypoints.chat_templates import check_template, read_template
from crosswind.text.chat import render_chat
from tests.support.front_end import tokenizer

TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
WRITTEN = {
    "chatml": "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in TURNS) + "<|im_start|>assistant\n",
    "llama2": "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello </s><s>[INST] Bye [/INST]",
}


@pytest.mark.parametrize("name", WRITTEN)
def test_the_built_in_templates(name):
    messages = [{"role": role, "content": text} for role, text in TURNS]
    assert render_chat(tokenizer(), messages, chat_template=read_template(name)).text == WRITTEN[name]


def test_a_mistake_in_a_file_is_found_at_the_start(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("Fine.\n{% for %}")
    with pytest.raises(ValueError, match="line 2"):
        check_template(tokenizer(), read_template(str(path)))
