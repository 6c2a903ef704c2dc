"""The flags of vLLM's server that have no counterpart here. For its engine's, see `crosswind.vllm_options`."""

import argparse

from crosswind.vllm_options import warn_ignored

IGNORED_SWITCHES = {
    "--cohere-is-reasoning-model": "There are no Cohere routes.",
    "--disable-frontend-multiprocessing": "The engine always has a process of its own.",
    "--enable-flash-late-interaction": "There is no late-interaction scoring.",
    "--enable-log-deltas": "Outputs are never logged.",
    "--enable-log-outputs": "Outputs are never logged.",
    "--enable-offline-docs": "/docs loads its scripts from the internet.",
    "--enable-prompt-tokens-details": "The usage always has them.",
    "--enable-reasoning": "Only --reasoning-parser decides that.",
    "--enable-request-id-headers": "A response always has X-Request-Id.",
    "--enable-server-load-tracking": "/load always has it.",
    "--log-error-stack": "An unexpected error is always logged with its stack.",
}
IGNORED_WITH_A_VALUE = {
    "--api-server-count": "One process serves HTTP.",
    "--cohere-format": "There are no Cohere routes.",
    "--data-parallel-supervisor-port": "The server watches its replicas itself.",
    "--dp-supervisor-probe-failure-threshold": "The server watches its replicas itself.",
    "--dp-supervisor-probe-interval-s": "The server watches its replicas itself.",
    "--dp-supervisor-probe-timeout-s": "The server watches its replicas itself.",
    "--endpoint-plugin-stop-timeout": "There are no endpoint plugins.",
    "--fingerprint-mode": "Responses have no system fingerprint.",
    "--fingerprint-value": "Responses have no system fingerprint.",
    "--max-log-len": "Prompts are logged only under --log-prompts.",
    "--sse-keep-alive-interval": "It has no such interval to set.",
    "--stream-interval": "Text is sent as soon as it is ready.",
}
UNSUPPORTED = {
    "--anthropic-disabled-thinking-effort": "Set the template's variables with --default-chat-template-kwargs.",
    "--enable-force-include-usage": "Send stream_options.include_usage with each request.",
    "--enable-per-request-metrics": "Read /metrics, or the log's line for each request.",
    "--enable-prompt-token-ids": "Send token ids as the prompt of /v1/completions.",
    "--enable-scale-out": "Send token ids as the prompt of /v1/completions.",
    "--enable-ssl-refresh": "Restart the server with the new certificate.",
    "--enable-tokenizer-info-endpoint": "There is no /tokenizer_info.",
    "--exclude-tools-when-tool-choice-none": "Leave the tools out of such a request.",
    "--grpc": "It serves HTTP only.",
    "--grpc-port": "It serves HTTP only.",
    "--h11-max-header-count": "Limit headers in a proxy in front of the server.",
    "--h11-max-incomplete-event-size": "Limit headers in a proxy in front of the server.",
    "--headless": "Use other machines through Ray.",
    "--headless-client-handshake-address": "Use other machines through Ray.",
    "--max-tokenize-tokens": "Use --max-body-bytes.",
    "--mm-tensor-refs-config": "Send images in the request.",
    "--reasoning-config": "Leave it out: --reasoning-parser sets the tags, for thinking_token_budget too.",
    "--reasoning-effort-map": "Set the template's variables with --default-chat-template-kwargs.",
    "--ssl-ciphers": "It uses uvicorn's defaults.",
    "--tokens-only": "Send token ids as the prompt of /v1/completions.",
    "--tool-server": "Run tools in the client.",
    "--tool-strict-level": "Set strict on each tool.",
    "--trust-request-chat-template": "Use --chat-template.",
    "--trust-request-mm-kwargs": "Use --mm-processor-kwargs.",
}
"""These affect results or security, so ignoring one would mislead the user."""
REFUSED_SHORT_FLAGS = dict.fromkeys(("-n", "-r"), "Use other machines through Ray.")

IGNORED_IN_A_JOB = {
    "--max-inflight": "Rows are read as the engine has room for them.",
    "--output-tmp-dir": "The output is written in place.",
}
UNSUPPORTED_IN_A_JOB = dict.fromkeys(
    """
    --chat-template-content-format --default-chat-template-kwargs --enable-metrics --host --port --prompt-adapters
    --response-role --return-tokens-as-token-ids --tool-parser-plugin --url
    """.split(),  # noqa: SIM905
    "Leave it out, or send the requests to a server.",
)
"""With those above, these are the flags of vLLM's `run-batch`, and one of our server's."""


class _IgnoreFlag(argparse.Action):
    def __call__(self, *_: object, **__: object) -> None:
        flag = self.option_strings[0]
        warn_ignored(flag, (IGNORED_SWITCHES | IGNORED_WITH_A_VALUE | IGNORED_IN_A_JOB)[flag])


class _IgnoreSwitch(_IgnoreFlag, argparse.BooleanOptionalAction):
    """Takes no value, and has a `--no-` form."""


class _RefuseFlag(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        parser.error(f"Crosswind does not support {self.option_strings[0]}. {self.const}")


def add_vllm_flags(parser: argparse.ArgumentParser, for_a_job: bool = False) -> None:
    for flag in IGNORED_SWITCHES:
        parser.add_argument(flag, action=_IgnoreSwitch, help=argparse.SUPPRESS)
    for flag in IGNORED_WITH_A_VALUE | (IGNORED_IN_A_JOB if for_a_job else {}):
        short = ["-asc"] * (flag == "--api-server-count")
        parser.add_argument(flag, *short, action=_IgnoreFlag, help=argparse.SUPPRESS)
    for flag, advice in (UNSUPPORTED | (UNSUPPORTED_IN_A_JOB if for_a_job else REFUSED_SHORT_FLAGS)).items():
        parser.add_argument(flag, action=_RefuseFlag, nargs="?", const=advice, help=argparse.SUPPRESS)
        if flag.startswith(("--enable-", "--exclude-", "--tokens-", "--trust-")):  # a switch, which may be turned off
            parser.add_argument(f"--no-{flag[2:]}", action="store_true", help=argparse.SUPPRESS)
