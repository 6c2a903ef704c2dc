"""The flags of vLLM's server that have no counterpart here. Its engine's are in `crosswind.config`."""

import argparse

IGNORED_SWITCHES = (
    "--disable-frontend-multiprocessing",
    "--enable-prompt-tokens-details",  # always on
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
    "--default-chat-template-kwargs": "Send chat_template_kwargs with each request.",
    "--enable-auto-tool-choice": "It has no tool calls.",
    "--enable-force-include-usage": "Send stream_options.include_usage with each request.",
    "--enable-reasoning": "A model's reasoning stays in the reply's content.",
    "--enable-ssl-refresh": "Restart the server with the new certificate.",
    "--lora-modules": "Merge the adapter into the model.",
    "--middleware": "Put a proxy before the server.",
    "--otlp-traces-endpoint": "It sends no traces.",
    "--reasoning-parser": "A model's reasoning stays in the reply's content.",
    "--return-tokens-as-token-ids": "Send return_tokens_as_token_ids with each request.",
    "--ssl-ciphers": "It uses uvicorn's defaults.",
    "--tool-call-parser": "It has no tool calls.",
    "--tool-parser-plugin": "It has no tool calls.",
    "--uds": "Use --host and --port.",
}
"""These bear on results or on security, so to ignore one would mislead."""


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        (flag,) = self.option_strings
        parser.error(f"Crosswind does not support {flag}. {UNSUPPORTED[flag]}")


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(*IGNORED_SWITCHES, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    parser.add_argument(*IGNORED_WITH_A_VALUE, help=argparse.SUPPRESS)
    for flag in UNSUPPORTED:
        parser.add_argument(flag, action=_Refuse, nargs="?", help=argparse.SUPPRESS)
