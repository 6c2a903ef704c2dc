"""SmolVLM behind a real server, through the `openai` and `anthropic` clients."""

import base64
import io

import anthropic
import openai
import pytest
import torch
import transformers
from PIL import ExifTags, Image, ImageDraw

from tests.support.oracle import Oracle
from tests.support.pictures import data_url, file_of, image_part, ok, picture_host, redirect
from tests.support.server import Server
from tests.support.vision import SMOLVLM

pytestmark = pytest.mark.slow

QUESTION = "What colour is the circle?"
WHOLE = {"do_image_splitting": False}  # each tile would take seconds


def photo():
    """A JPEG that is stored on its side."""
    picture, exif = Image.new("RGB", (400, 300), "white"), Image.Exif()
    ImageDraw.Draw(picture).ellipse((40, 50, 240, 250), fill="red")
    exif[ExifTags.Base.Orientation] = 6
    return file_of(picture, "JPEG", exif=exif)


PHOTO = photo()
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg"}}
BLOCK["source"]["data"] = base64.b64encode(PHOTO).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "photo.jpg").write_bytes(PHOTO)
    return folder


@pytest.fixture(scope="module")
def host():
    with picture_host(answers := {"/photo": ok(PHOTO), "/moved": redirect("/photo")}) as host:
        answers["/away"] = redirect(f"http://localhost:{host.server_port}/photo")
        yield host


@pytest.fixture(scope="module")
def server(folder):
    flags = "--device cpu --dtype float32 --num-gpu-blocks-override 64 --limit-mm-per-prompt.image 2".split()  # noqa: SIM905
    flags += ["--mm-processor-kwargs.do_image_splitting", "false", "--allowed-media-domains", "127.0.0.1"]
    variables = {"OMP_NUM_THREADS": "2", "no_proxy": "127.0.0.1,localhost"}
    with Server(folder, SMOLVLM, *flags, "--allowed-local-media-path", folder, variables=variables) as server:
        yield server


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def chat(server, *parts, **more):
    options = {"temperature": 0, "max_tokens": 4, "logprobs": True, "extra_body": {"return_token_ids": True}}
    return server.openai().chat.completions.create(model=SMOLVLM, messages=asking(*parts), **options | more)


@pytest.fixture(scope="module")
def answer(server):
    return chat(server, image_part(data_url(PHOTO)))


def test_it_follows_transformers(answer):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    text = processor.apply_chat_template(asking({"type": "image"}), add_generation_prompt=True)
    picture = transformers.image_utils.load_image(Image.open(io.BytesIO(PHOTO)))
    inputs = processor(text=text, images=[picture], return_tensors="pt", **WHOLE)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    oracle, (choice,) = Oracle(model), answer.choices
    oracle.model = lambda token_ids: model(token_ids, pixel_values=inputs["pixel_values"])
    assert answer.prompt_token_ids == inputs["input_ids"][0].tolist()
    oracle.assert_greedy(answer.prompt_token_ids, choice.token_ids, [each.logprob for each in choice.logprobs.content])
    assert "red" in choice.message.content.lower()


def test_each_kind_of_url_gives_the_same_image(server, answer, host, folder):
    padded = data_url(PHOTO + bytes(2 << 20))  # a large body takes another way through the server
    for url in (f"{host.url}/moved", (folder / "photo.jpg").as_uri(), padded):
        again = chat(server, image_part(url))
        assert again.choices[0].message.content == answer.choices[0].message.content
        assert again.usage.prompt_tokens_details.cached_tokens > 64


def test_the_other_protocols_give_the_same_answer(server, answer):
    said, tokens = answer.choices[0].message.content, answer.usage.prompt_tokens
    parts = [{"type": "input_image", "image_url": data_url(PHOTO)}, {"type": "input_text", "text": QUESTION}]
    response = server.openai().responses.create(
        model=SMOLVLM, input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=4
    )
    assert (response.output_text.strip(), response.usage.input_tokens) == (said.strip(), tokens)
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    message = client.messages.create(model=SMOLVLM, messages=asking(BLOCK), max_tokens=4, extra_body={"temperature": 0})
    assert message.content[0].text.strip() == said.strip()
    assert client.messages.count_tokens(model=SMOLVLM, messages=asking(BLOCK)).input_tokens == tokens
    assert server.ask("/tokenize", {"messages": asking(image_part(data_url(PHOTO)))}).json["count"] == tokens


def test_a_tool_result_may_be_an_image(server):
    question = {"role": "user", "content": "Look."}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1"}
    output["output"] = [{"type": "input_image", "image_url": data_url(PHOTO)}]
    response = server.openai().responses.create(model=SMOLVLM, input=[question, call, output], max_output_tokens=1)

    def count(content):
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]}
        return server.ask("/v1/messages/count_tokens", {"messages": [question, use, result]}).json["input_tokens"]

    assert response.usage.input_tokens == count([BLOCK]) > count([]) + 64


def test_a_refusal_is_a_400_that_says_why(server, host, folder):
    header = file_of(Image.new("1", (8000, 6000)))[:100]  # decoding would call it damaged
    for parts, words in [
        ([image_part(data_url(PHOTO[:1000]))], "Image 0 is damaged"),
        ([image_part(data_url(header))], "--max-image-memory"),
        ([image_part(data_url(PHOTO))] * 3, "--limit-mm-per-prompt"),
        ([image_part(data_url(PHOTO)), {"type": "text", "text": "<image>"}], "holds '<image>'"),
        ([image_part(f"{host.url}/away")], "--allowed-media-domains"),
        ([image_part((folder.parent / "photo.jpg").as_uri())], "--allowed-local-media-path"),
        ([{"type": "image_pil", "image_pil": [[[1, 2, 3]]]}], "must be a URL"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "video_url"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(server, *parts, stream=True)
        assert words in refusal.value.body["message"] and refusal.value.param == "messages"
