"""BERT-style encoders. `families` describes them without torch, and `model` is their mathematics."""
