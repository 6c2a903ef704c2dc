"""Which of a checkpoint's modules can take LoRA. Needs no torch, so that adapters are checked where requests arrive."""

from crosswind.backend import DecoderSpec, Storage
from crosswind.backend.adapter import Target
from crosswind.models.blocks import decoder_modules


def adapter_targets(spec: DecoderSpec, storage: Storage) -> dict[str, Target]:
    """By every name that an adapter may use. One trained on a model without its head leaves off the first word."""
    targets = {}
    for module in decoder_modules(spec):
        if not (module.takes_lora and module.inputs):
            continue
        templates = module.stored_names(storage)
        for template in templates:
            name, outputs = template.format(module.layer), module.stored_rows(templates, template)
            others = [prefix + name.removeprefix(storage.optional_prefix) for prefix in storage.other_prefixes]
            for spelling in (name, name.partition(".")[2], *others):
                targets[spelling] = Target(name, outputs, module.inputs)
    return targets
