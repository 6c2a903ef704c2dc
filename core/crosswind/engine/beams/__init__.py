"""Beam search: which candidates survive, and how they take over the rows and blocks of the beams that were dropped."""
