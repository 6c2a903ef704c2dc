"""Limits the tokens that a request may sample: structured output on llguidance, `allowed_token_ids` and `bad_words`.

In the front end, `to_lark` writes a grammar and `checker` tests it. It reaches the engine in a `Constraint`. There
`compiler` compiles it on other threads, and `matchers` fills each step's bitmasks.
"""
