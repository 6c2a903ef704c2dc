"""The first step: from a model's name to its files on this machine. Needs no torch."""

from crosswind.weights.finding.files import damaged, read_any_json, read_json, unreadable
from crosswind.weights.finding.model_files import ModelFiles, check_tokenizer_files, source_of
from crosswind.weights.finding.shards import WEIGHT_FILES, weight_entry, weight_files
from crosswind.weights.finding.source import Unreachable

__all__ = [
    "WEIGHT_FILES",
    "ModelFiles",
    "Unreachable",
    "check_tokenizer_files",
    "damaged",
    "read_any_json",
    "read_json",
    "source_of",
    "unreadable",
    "weight_entry",
    "weight_files",
]
