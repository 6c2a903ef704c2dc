"""Finds reasoning and tool calls in a reply, as it arrives."""
