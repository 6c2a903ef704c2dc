"""Text in and text out: everything between a prompt and the engine's token ids."""
