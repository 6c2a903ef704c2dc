"""Each type of model that sees, against transformers. The same cases run on the CPU's kernels and on a GPU."""

import contextlib
import functools
import tracemalloc
from dataclasses import replace

import pytest
import torch
import transformers

from crosswind import LLM, SamplingParams
from crosswind.backend import MediaItem
from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare, start
from tests.support.oracle import Oracle
from tests.support.reference import assert_greedy, generate, running
from tests.support.seeing import CRAMPED, OTHER_WIDE, TALL, WIDE, Seeing
from tests.support.vision import MODELS, SMOLVLM, VisionOracle, judge, picture, placeholder, write_vision

pytestmark = pytest.mark.slow
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: write_vision(tmp_path_factory.mktemp("vision"), name))


@pytest.fixture
def seeing(checkpoint):
    with contextlib.ExitStack() as stack:

        def open_engine(name, device="reference", **options):
            oracle, options = checkpoint(name), CRAMPED | {"dtype": "float32", "num_gpu_blocks_override": 64} | options
            if device == "reference":
                engine = running(oracle.folder, **options)
            else:
                engine = contextlib.closing(start(prepare(EngineConfig(oracle.folder, device=device, **options))))
            return Seeing(stack.enter_context(engine), oracle, name)

        yield open_engine


def count_encoded(seeing):
    """A list that gains each item that goes through the tower."""
    tower, encoded = seeing.engine._executor.runner.media.tower, []
    encode = tower.encode
    tower.encode = lambda items: encoded.extend(items) or encode(items)
    return encoded


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("name", MODELS)
def test_images_follow_transformers_and_a_second_question_reuses_them(seeing, name, device):
    model = seeing(name, device)
    model.check_a_mixed_batch()

    question = "What is in this picture? Describe each thing in it."
    (first,) = model.check((f"Look: @ {question}", [picture(61, 58, seed=3)]))
    encoded = count_encoded(model)
    model.engine._executor.runner.media.clear()
    model.check((f"Look: @{question.upper()}", [picture(61, 58, seed=3)]))
    assert not encoded
    assert model.cached[0] >= first.media[-1].end


@pytest.mark.parametrize("device", ["reference", "cpu", GPU])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "qwen2_5_vl"])
def test_a_hit_that_ends_with_the_image_inside_a_block_gives_the_logprobs_of_an_uncached_run(seeing, name, device):
    model = seeing(name, device)
    media, encoded = model.engine._executor.runner.media, count_encoded(model)
    media._add_to_cache = lambda digest, embeddings: None
    texts = ["Here it is: @ Why?", "Here it is: @Describe each thing in it, and then count them.", "Here it is: @?"]

    requests = [model.request(text, [WIDE]) for text in texts]
    cached = model.run(requests[:2])  # these two arrive in the same step
    hits, num_encoded = model.cached, len(encoded)
    cached += model.run(requests[2:])
    end = requests[0].media[-1].end
    assert end % CRAMPED["block_size"] and hits + model.cached == [0, end, end]
    assert len(encoded) == num_encoded == 1

    for text, tokens in zip(texts, cached, strict=True):
        model.engine.reset_prefix_cache()
        (uncached,) = model.run([model.request(text, [WIDE])])
        assert model.cached == [0]
        assert [each.token_id for each in tokens] == [each.token_id for each in uncached]
        assert [each.logprob for each in tokens] == pytest.approx(
            [each.logprob for each in uncached], abs=model.tolerance
        )


@pytest.mark.parametrize("device", ["reference", GPU])
@pytest.mark.parametrize(("name", "mode"), [("qwen3_vl", "recompute"), ("qwen3_5", "swap"), ("gemma3", "recompute")])
def test_images_survive_preemption(seeing, name, mode, device):
    options = {"num_gpu_blocks_override": 10, "max_model_len": 128, "preemption_mode": mode, "swap_space": 0.01}
    model = seeing(name, device, enable_prefix_caching=False, async_scheduling=True, **options)
    model.check(("A @ b", [WIDE]), ("C @ d", [TALL]), ("E @ f", [OTHER_WIDE]), max_tokens=50)
    assert model.engine.stats().preemptions


def test_an_image_that_was_evicted_between_two_chunks_is_encoded_again(seeing):
    model = seeing("qwen2_5_vl", max_num_batched_tokens=16)
    media, encoded = model.engine._executor.runner.media, count_encoded(model)
    media._add_to_cache = lambda digest, embeddings: None
    model.check(("A @ b", [WIDE]))
    assert len(encoded) == 3


def test_only_requests_with_equal_salts_share_an_images_embeddings(seeing):
    model = seeing("qwen2_5_vl", enable_prefix_caching=False)
    encoded, counts = count_encoded(model), []
    for salt in ("a", "a", "b", None):
        model.run([replace(model.request("@", [WIDE], max_tokens=1), cache_salt=salt)])
        counts.append(len(encoded))
    assert counts == [1, 1, 2, 3]


def test_the_store_of_embeddings_is_bounded(seeing):
    model = seeing("qwen2_5_vl")
    media = model.engine._executor.runner.media
    media._capacity = 100
    model.run([model.request("@", [picture(70, 37, seed)], max_tokens=1) for seed in range(5)])
    assert [len(embeddings) for embeddings in media._cache.values()] == [45, 45]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 512}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
        ("mistral3", {"size": {"longest_edge": 24}}),
    ],
)
def test_a_request_may_change_the_processors_settings(seeing, name, options):
    model = seeing(name)
    (request,) = model.check(("Look\n@\nand say", [WIDE]), options=options)
    assert len(request.prompt_token_ids) != len(model.request("Look\n@\nand say", [WIDE]).prompt_token_ids)


def test_prompt_logprobs_and_drafts_pass_through_images(seeing):
    model = seeing("gemma3", speculative_model="[ngram]", ngram_prompt_lookup_min=1)
    text = "Some words first, so that a chunk would end in it: @ and more"
    (tokens,) = model.run([model.request(text, [WIDE], max_tokens=12, prompt_logprobs=0)])
    token_ids, oracle = model.oracle.given(text.replace("@", "<begin_image>"), [WIDE])
    following = [token.token_id for token in tokens]
    expected = oracle.logprobs([token_ids[0], *following])[range(len(following)), following]
    assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4", "mistral3"])
def test_the_batch_that_memory_is_measured_with_is_at_least_the_largest_image(seeing, name):
    tower = (model := seeing(name)).engine._executor.runner.media.tower
    tower._batch_patches = 1
    blanks = tower.largest_batch()
    assert len(tower.encode(blanks)) == sum(item.length for item in blanks)
    largest = model.processor.process(picture(400, 400)).items[0]
    assert sum(item.arrays["pixels"].size for item in blanks) >= largest.arrays["pixels"].size


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_a_large_image_is_resized_before_it_is_copied_into_arrays(seeing, name):
    processor, large = seeing(name).processor, picture(1500, 1000)
    processor.process(WIDE)  # imports
    tracemalloc.start()  # it sees numpy's memory, and not Pillow's
    try:
        processor.process(large)
        assert tracemalloc.get_traced_memory()[1] < large.width * large.height
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_embeddings_in_place_of_tokens_follow_transformers(tiny, family):
    """GPT-2 adds its positions to them, and Gemma does not scale them."""
    model = Oracle(tiny(family)).model
    given = torch.randn(2, 40, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    with running(tiny(family), max_num_batched_tokens=24, block_size=8) as engine:
        assert engine.info.embedding_size == given.shape[2]
        for rows in given:  # the same ids lie under both, so the second must miss the prefix cache
            (tokens,) = generate(engine, [[5] * 44], media=(MediaItem.from_embeddings(3, rows.numpy()),))

            def forward(ids, rows=rows):
                embedded = model.get_input_embeddings()(ids)
                return model(inputs_embeds=torch.cat([embedded[:, :3], rows[None], embedded[:, 43:]], dim=1))

            assert_greedy(judge(forward), [[5] * 44], [tokens])


def test_the_real_smolvlm():
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    config = EngineConfig(SMOLVLM, device="cpu", dtype="float32", max_model_len=512, num_gpu_blocks_override=32)
    with contextlib.closing(start(prepare(config))) as engine:
        text = "<|im_start|>User:@Describe the picture.<end_of_utterance>\nAssistant:"
        seeing = Seeing(engine, VisionOracle(SMOLVLM, model), "idefics3")
        seeing.check((text, [picture(300, 200)]), options={"size": {"longest_edge": 512}})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"])
def test_bfloat16_on_a_gpu_with_the_tower_in_the_memory_budget(seeing, name):
    model = seeing(name, "cuda", dtype="bfloat16", num_gpu_blocks_override=None, gpu_memory_utilization=0.05)
    model.tolerance = 0.3
    model.check_a_mixed_batch()
    assert model.engine._executor.runner.media._peak_bytes


@pytest.mark.gpu
def test_a_common_shape_on_cudnn(seeing, monkeypatch):
    for name in ("CUDNN_MIN_LENGTH", "CUDNN_AFTER_SCORES"):
        monkeypatch.setattr(f"crosswind.models.vision.qwen_layers.{name}", 0)
    model = seeing("qwen3_5", "cuda", dtype="bfloat16")
    model.tolerance = 0.3
    model.check(("@@", [WIDE, OTHER_WIDE]))


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_tower_survives_sleep_and_takes_new_weights(tmp_path, device):
    oracle, params = write_vision(tmp_path, "qwen3_vl"), SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    text = f"What is {placeholder('qwen3_vl')}?"

    def check():
        (output,) = llm.generate({"prompt": text, "multi_modal_data": {"image": WIDE}}, params, use_tqdm=False)
        (choice,), (token_ids, given) = output.outputs, oracle.given(text, [WIDE])
        logprobs = [entry[token].logprob for token, entry in zip(choice.token_ids, choice.logprobs, strict=True)]
        given.assert_greedy(token_ids, choice.token_ids, logprobs)

    with LLM(tmp_path, device=device, dtype="float32", num_gpu_blocks_override=64, **CRAMPED) as llm:
        check()
        llm.sleep()
        llm.wake_up()
        trained = [(name, each) for name, each in oracle.model.state_dict().items() if ".visual.blocks.0." in name]
        for _, tensor in trained:
            tensor.mul_(1.5)
        llm.update_weights(trained)
        check()
        with pytest.raises(ValueError, match=r"no tensor model\.visual\.blocks\.0\.attn\.qkv\.base_layer"):
            llm.update_weights([("model.visual.blocks.0.attn.qkv.base_layer.weight", torch.ones(96, 32))])
