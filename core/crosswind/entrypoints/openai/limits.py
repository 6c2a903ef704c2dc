"""The server's bounds on what one request may ask for."""

from collections.abc import Sequence

from crosswind.entrypoints.openai.protocol import GenerationRequest
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError


def check_limit(param: str, what: str, count: int, limit: int, flag: str) -> None:
    if count > limit:
        raise InputError(f"{param}: this server takes at most {limit} {what} ({flag}).", param)


def check_generation(body: GenerationRequest, prompts: int, limits: Settings) -> None:
    choices, param = max((body.n or 1, "n"), (body.best_of or 1, "best_of"))
    check_limit(param, "choices for a prompt", choices, limits.max_n, "--max-n")
    check_limit(param, "choices in all", choices * prompts, limits.max_choices, "--max-choices")
    check_limit("stop_token_ids", "stop tokens", len(body.stop_token_ids or ()), limits.max_stops, "--max-stops")
    _check_strings("stop", "stop string", [body.stop] if isinstance(body.stop, str) else body.stop or (), limits)
    _check_strings("bad_words", "bad word", body.bad_words or (), limits)


def _check_strings(param: str, what: str, strings: Sequence[str], limits: Settings) -> None:
    check_limit(param, f"{what}s", len(strings), limits.max_stops, "--max-stops")
    longest = max(map(len, strings), default=0)
    check_limit(param, f"characters in a {what}", longest, limits.max_stop_length, "--max-stop-length")
