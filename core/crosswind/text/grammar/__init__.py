"""Limits the tokens that a request may sample: structured output on llguidance, `allowed_token_ids` and `bad_words`.

In the front end, `checker` has a child process write a grammar and test it. `to_lark` does the writing, with
`json_schema` for schemas and `context_free` for GBNF and Lark. The grammar reaches the engine in a `Constraint`. There
`compiler` compiles it on other threads, and `matchers` fills each step's bitmasks. Near a string's `maxLength` they
come from `length_masks`, which is quicker than llguidance.
"""
