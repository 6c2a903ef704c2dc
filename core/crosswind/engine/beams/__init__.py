"""Beam search: which continuations go on, and how they take over the rows and blocks of those that do not."""
