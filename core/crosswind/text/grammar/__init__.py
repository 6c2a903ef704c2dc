"""Which tokens a request may draw: structured output on llguidance, `allowed_token_ids` and `bad_words`.

Where requests are read, `checker` has `source` write a grammar, and tries it out. That goes to the engine in a
`Constraint`. There `compiler` builds it on other threads, and `guides` fills each step's masks.
"""
