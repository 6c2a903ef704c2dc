"""Crosswind: LLM inference and serving, with vLLM's interface."""

__version__ = "0.1.0"
