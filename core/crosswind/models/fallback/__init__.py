"""Runs a causal model that has no family through transformers' own modules, with the backend's paged attention.

A step's tokens pass through as one long sequence, each with its own position. That is correct only if tokens interact
in attention alone, and if that attention is plain causal attention. `inspection` checks this before the weights are
downloaded, and `verification` checks it numerically once they are loaded.
"""
