"""The checks that every backend gets, on each model. A file has the name of its part."""
