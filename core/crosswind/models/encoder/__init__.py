"""BERT-style encoders. `kinds` describes them without torch, and `model` runs them."""
