"""BERT-style encoders. `kinds` describes them without torch, `weights` loads them, and `model` is their mathematics."""
