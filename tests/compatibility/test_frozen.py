"""The frozen fixtures are never edited, and every promise in their public.txt is kept."""

import hashlib

import pytest

from tests.support.frozen import FROZEN, ROOT
from tests.support.promises import broken_promises

DIGEST = "568db0e64a2301920ad06bca490a1b7aaeb26276d62a89569fa29fb9cc55168f"
RELEASED = (FROZEN / "public.txt").read_text(encoding="utf-8")

SPEC_END = "crosswind.backend.DecoderSpec.experts = None  [field]\n"
MODULE_END = "crosswind.runtime.Module.bias  [field of a tuple]\n"
EMBED = "crosswind.runtime.Ops.embed(input_ids, embedding)"
BREAKING = [
    ("crosswind.LLM.close()\n", ""),
    ("max_loras = 4", "max_loras = 8"),
    ("max_loras = 4", "max_loras"),
    (EMBED, "crosswind.runtime.Ops.embed(input_ids, embedding, scale)"),
    (EMBED, "crosswind.runtime.Ops.embed(input_ids, embedding, *, scale)"),
    (EMBED, "crosswind.runtime.Ops.embed(input_ids, table)"),
    (EMBED, "crosswind.runtime.Ops.embed(input_ids, *, embedding)"),
    (EMBED, "crosswind.runtime.Ops.embed"),
    (EMBED, f"{EMBED}  [abstract]"),
    (EMBED, f"{EMBED}  [async]"),
    (EMBED, f"{EMBED}\ncrosswind.runtime.Ops.route(x)  [abstract]"),
    ("(model, tokenizer=None, **options)", "(model, device=None, tokenizer=None, **options)"),
    ("(model, tokenizer=None, **options)", "(model, tokenizer=None)"),
    ("step_timeout=300.0", "step_timeout=30.0"),
    (SPEC_END, f"{SPEC_END}crosswind.backend.DecoderSpec.layers  [field]\n"),
    (SPEC_END, f"crosswind.backend.DecoderSpec.layers = ()  [field]\n{SPEC_END}"),
    (SPEC_END, SPEC_END.replace("[field]", "[field, by keyword]")),
    (MODULE_END, f"{MODULE_END}crosswind.runtime.Module.kind = None  [field of a tuple]\n"),
    ("class crosswind.InputError(ValueError)", "class crosswind.InputError"),
    ("--runner {auto,generate,pooling}", "--runner {auto,generate}"),
    ("FEATURES = {Feature.DRAFTS, ", "FEATURES = {"),
    ("Capabilities.features = {}", "Capabilities.features = {Feature.LORA}"),
    ("limit_mm_per_prompt={}  [", "limit_mm_per_prompt={'image': 0}  ["),
    ("ChatRequest.model\n", "ChatRequest.model  [required]\n"),
    ("crosswind batch --chat\n", "crosswind batch --chat\ncrosswind batch --name VALUE  [required]\n"),
    ("GET /health  [needs no key]", "GET /health"),
]
COMPATIBLE = [
    (EMBED, "crosswind.runtime.Ops.embed(input_ids, embedding, scale=1.0, *, slots=None)"),
    (EMBED, f"{EMBED}\ncrosswind.runtime.Ops.route(x)"),
    ("Executor.close()  [abstract]", "Executor.close()"),
    (SPEC_END, f"{SPEC_END}crosswind.backend.DecoderSpec.layers = ()  [field]\n"),
    (SPEC_END, f"crosswind.backend.DecoderSpec.layers = ()  [field, by keyword]\n{SPEC_END}"),
    (SPEC_END, f"{SPEC_END}class crosswind.backend.New\ncrosswind.backend.New.size  [field of a tuple]\n"),
    ("DecoderSpec.rope  [field]", "DecoderSpec.rope = None  [field]"),
    ("Feature.LORA\n", "Feature.LORA\ncrosswind.backend.Feature.SINKS\n"),
    ("FEATURES = {", "FEATURES = {Feature.SINKS, "),
    ("--runner {auto,generate,pooling}", "--runner {auto,draft,generate,pooling}"),
    ("enable_sleep_mode=False  [vLLM's, asks for nothing]", "enable_sleep_mode = False"),
]


def test_nothing_frozen_has_been_edited():
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(FROZEN).as_posix() for path in FROZEN.rglob("*") if path.is_file()):
        if "__pycache__" not in name:
            digest.update(name.encode() + hashlib.sha256((FROZEN / name).read_bytes()).digest())
    assert digest.hexdigest() == DIGEST, "These files stand for users' code. Change Crosswind, and restore them."


def test_every_promise_of_the_first_release_is_kept():
    assert broken_promises(RELEASED, (ROOT / "docs" / "public.txt").read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(("old", "new"), BREAKING)
def test_a_breaking_change_is_found(old, new):
    assert broken_promises(RELEASED, RELEASED.replace(old, new))


@pytest.mark.parametrize(("old", "new"), COMPATIBLE)
def test_a_compatible_change_is_allowed(old, new):
    assert old in RELEASED and broken_promises(RELEASED, RELEASED.replace(old, new)) == []
