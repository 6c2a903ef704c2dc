"""`LoRARequest`, at vLLM's import path."""

from crosswind.lora.request import LoRARequest

__all__ = ["LoRARequest"]
