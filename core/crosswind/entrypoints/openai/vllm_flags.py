"""The flags of vLLM's server that have no counterpart here. For its engine's, see `crosswind.vllm_options`."""

import argparse

IGNORED_SWITCHES = (
    "--disable-frontend-multiprocessing",
    "--enable-prompt-tokens-details",  # always on
    "--enable-reasoning",  # --reasoning-parser is enough
    "--enable-request-id-headers",  # always on
    "--enable-server-load-tracking",
)
IGNORED_WITH_A_VALUE = (
    "--api-server-count",
    "--chat-template-content-format",  # a text model always gets the parts as one string
    "--disable-access-log-for-endpoints",
    "--max-log-len",
    "--stream-interval",
)
UNSUPPORTED = {
    "--enable-force-include-usage": "Send stream_options.include_usage with each request.",
    "--enable-ssl-refresh": "Restart the server with the new certificate.",
    "--exclude-tools-when-tool-choice-none": "Leave the tools out of such a request.",
    "--middleware": "Put a proxy in front of the server.",
    "--otlp-traces-endpoint": "It sends no traces.",
    "--return-tokens-as-token-ids": "Send return_tokens_as_token_ids with each request.",
    "--ssl-ciphers": "It uses uvicorn's defaults.",
    "--tool-parser-plugin": "Install the parser as a plugin, with the hook crosswind_tool_parsers.",
    "--uds": "Use --host and --port.",
}
"""These affect results or security, so ignoring one would mislead the user."""


class _RefuseFlag(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        (flag,) = self.option_strings
        parser.error(f"Crosswind does not support {flag}. {UNSUPPORTED[flag]}")


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(*IGNORED_SWITCHES, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    parser.add_argument(*IGNORED_WITH_A_VALUE, help=argparse.SUPPRESS)
    for flag in UNSUPPORTED:
        parser.add_argument(flag, action=_RefuseFlag, nargs="?", help=argparse.SUPPRESS)
