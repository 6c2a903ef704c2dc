"""Resolves a model's name to its files on this machine, and downloads them if needed. Does not import torch."""

from crosswind.weights.finding.digests import check_file_digests, file_digests
from crosswind.weights.finding.files import read_json
from crosswind.weights.finding.model_files import ModelFiles, check_tokenizer_files, pin_revision, source_of
from crosswind.weights.finding.shards import weight_entry, weight_files
from crosswind.weights.finding.source import Unreachable

__all__ = [
    "ModelFiles",
    "Unreachable",
    "check_file_digests",
    "check_tokenizer_files",
    "file_digests",
    "pin_revision",
    "read_json",
    "source_of",
    "weight_entry",
    "weight_files",
]
