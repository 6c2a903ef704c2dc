"""Speculative decoding: a cheap proposer drafts the next tokens, and one step of the model verifies them all."""
