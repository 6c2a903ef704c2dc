"""One decoder, its reference ops, and the families of checkpoints that it runs."""
