"""The protocols of coding agents: OpenAI's Responses and Anthropic's Messages.

Each translates its request into a chat request, and writes that chat's reply in its own format. Templates, tools,
structured output, limits and metrics are the chat route's.
"""
