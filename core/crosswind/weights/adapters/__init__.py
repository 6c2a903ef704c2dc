"""Finds, reads and checks PEFT's LoRA adapters. This runs in the front end, so it does not import torch."""
