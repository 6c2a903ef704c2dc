"""A real server under seeded mixed traffic, and a verdict on how it held. See docs/soak.md."""
