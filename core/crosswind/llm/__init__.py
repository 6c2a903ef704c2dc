"""`LLM` and `AsyncLLM`, and the clients through which they reach an engine on a thread or in a process."""
