"""Runs a causal model that has no family through transformers' own modules, with the backend's paged attention.

A step's tokens pass through as one long sequence, each with its own position. That is right only if tokens meet
nowhere but in attention, and if that attention is the plain causal kind. `inspection` checks so before the weights are
fetched, and `trial` checks again, by the numbers, once they are loaded.
"""
