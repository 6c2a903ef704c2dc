"""The reference sampler, in tensor ops that every device has."""
