"""Finding a checkpoint, and reading it into the decoder's tensors."""
