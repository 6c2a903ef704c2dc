"""PEFT's LoRA adapters: found, read and checked against the model where requests arrive, so without torch."""
