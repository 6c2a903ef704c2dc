"""What sampling means, in tensor ops that any device has."""
