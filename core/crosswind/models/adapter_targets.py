"""Which of a checkpoint's modules can take LoRA. Needs no torch, so that adapters are checked where requests arrive."""

from collections.abc import Iterator

from crosswind.backend import DecoderSpec, Storage
from crosswind.backend.adapter import AdapterTargets, Target
from crosswind.models.blocks import decoder_modules


def adapter_targets(spec: DecoderSpec, storage: Storage, vocabulary: bool = True) -> AdapterTargets:
    """With `vocabulary`, they include the embedding and the head."""
    modules: dict[str, Target] = {}
    for target in (*_projections(spec, storage), *(_vocabulary(spec, storage) if vocabulary else ())):
        name = target.module
        others = [prefix + name.removeprefix(storage.optional_prefix) for prefix in storage.other_prefixes]
        # An adapter that was trained on the model without its head leaves off the first word.
        modules |= dict.fromkeys((name, name.split(".", 1)[-1], *others), target)
    return AdapterTargets(modules, storage.skipped)


def _projections(spec: DecoderSpec, storage: Storage) -> Iterator[Target]:
    for module in decoder_modules(spec):
        if module.takes_lora and module.inputs:
            templates = module.stored_names(storage)
            for template in templates:
                yield Target(template.format(module.layer), module.stored_rows(templates, template), module.inputs)


def _vocabulary(spec: DecoderSpec, storage: Storage) -> Iterator[Target]:
    yield Target(storage.modules["embedding"][0], spec.hidden_size, spec.vocab_size, "embedding")
    yield Target(storage.modules["head"][0], spec.vocab_size, spec.hidden_size, "head")
