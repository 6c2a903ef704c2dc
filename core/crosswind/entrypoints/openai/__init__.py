"""The HTTP server, which speaks OpenAI's API with vLLM's additions."""
