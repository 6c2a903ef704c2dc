"""Reads a command line as vLLM does: `_` for `-`, dotted flags, and `--config FILE.yaml`."""

import argparse
import difflib
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from crosswind.errors import one_line

FLAG_NAME = re.compile(r"^--[\w-]+(?==|$)")
DOTTED_FLAG = re.compile(r"(--[\w-]+|-[acsd]c)\.([\w.-]+)(?:=(.*))?", re.DOTALL)
MAX_DOTTED_KEYS = 32


class Parser(argparse.ArgumentParser):
    """Reads `_` in a flag as `-`, and `--config FILE.yaml` as flags that come before all the others."""

    def __init__(self, prog: str | None = None, **settings: Any) -> None:
        self.actions: dict[str, argparse.Action] = {}
        """By each spelling of a flag, or by a positional argument's name. argparse keeps its own list private."""
        self.repeatable: set[str] = set()
        self.early_flags: dict[str, Callable[[str], None]] = {}
        """Flags that affect how the others are read, each with the function that first gets its value."""
        super().__init__(prog, allow_abbrev=False, **settings)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        return self._add_and_record(super().add_argument, *names, **settings)

    def add_argument_group(self, *arguments: Any, **settings: Any) -> Any:
        group: Any = super().add_argument_group(*arguments, **settings)
        group.add_argument = partial(self._add_and_record, group.add_argument)
        return group

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        end = argv.index("--") if "--" in argv else len(argv)
        words = self.respell(argv[:end])
        if "--config" in self.actions:
            finder = Parser(prog=self.prog, add_help=False)
            finder.add_argument("--config", type=Path)
            if path := finder.parse_known_args(words)[0].config:
                # The flag between them ends a list of values, which would otherwise take in a positional argument.
                words = [*self._config_flags(path), f"--config={path}", *words]
        for match in filter(None, map(FLAG_NAME.match, words)):
            self._find_flag(match[0])
        for flag, apply in self.early_flags.items():
            finder = Parser(prog=self.prog, add_help=False)
            finder.add_argument(flag, dest="value")
            if value := finder.parse_known_args(words)[0].value:
                apply(value)
        return self.parse_args([*words, *argv[end:]]) if argv[end:] else self.parse_intermixed_args(words)

    def respell(self, words: Sequence[str]) -> list[str]:
        """The same flags, as argparse knows them."""

        def with_hyphens(match: re.Match[str]) -> str:
            return match[0] if match[0] in self.actions else match[0].replace("_", "-")

        return self._join_dotted_flags([FLAG_NAME.sub(with_hyphens, word) for word in words])

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")  # without the usage, which is a page long

    def _add_and_record(self, add: Callable[..., argparse.Action], *names: str, **settings: Any) -> argparse.Action:
        action = add(*names, **settings)
        self.actions.update(dict.fromkeys(action.option_strings or names, action))
        if settings.get("action") == "append":
            self.repeatable.update(names)
        return action

    def _find_flag(self, flag: str) -> argparse.Action:
        if flag not in self.actions:
            guesses = difflib.get_close_matches(flag, [name for name in self.actions if name.startswith("-")], n=1)
            self.error(f"There is no flag {flag}." + (f" Did you mean {guesses[0]}?" if guesses else ""))
        return self.actions[flag]

    def _join_dotted_flags(self, words: list[str]) -> list[str]:
        """As in vLLM, `--flag.a 1 --flag.b.c 2` stands for `--flag '{"a": 1, "b": {"c": 2}}'`."""
        others, remaining = [], iter(words)
        objects: dict[str, dict[str, Any]] = {}
        for word in remaining:
            if not (match := DOTTED_FLAG.fullmatch(word)):
                others.append(word)
                continue
            action, (*path, key) = self._find_flag(match[1].replace("_", "-")), match[2].split(".")
            flag = action.option_strings[0]
            value = next(remaining, "--") if match[3] is None else match[3]
            if action.metavar != "JSON":
                self.error(f"{flag} takes no JSON object, so it has no key {match[2]}.")
            if match[3] is None and value.startswith("--"):
                self.error(f"{word} needs a value.")
            if len(path) >= MAX_DOTTED_KEYS:
                self.error(f"A key of {flag} has more than {MAX_DOTTED_KEYS} levels.")
            table = objects.setdefault(flag, {})
            for name in path:
                if not isinstance(table := table.setdefault(name, {}), dict):
                    self.error(f"{name} in {flag} is given both a value and keys.")
            table[key] = json_or_text(value)
        if mixed := objects.keys() & {word.partition("=")[0] for word in others}:
            self.error(f"Give {min(mixed)} either whole or key by key, but not both.")
        return [*others, *(f"{flag}={json.dumps(table)}" for flag, table in objects.items())]

    def _config_flags(self, path: Path) -> list[str]:
        words: list[str] = []
        for key, value, raw_value in _read_yaml(path):
            if key == "model" and (positional := self.actions.get(key)):
                positional.nargs, positional.required, positional.default = "?", False, str(raw_value)
                continue
            action = self._find_flag(flag := flag_name(key))
            if action.dest in ("config", "help"):
                self.error(f"{key} cannot be given in {path}.")
            if action.type in (None, str) and action.nargs != 0:
                value = raw_value  # YAML would read the api-key 007 as 7, and the stop string no as false
            if action.nargs == 0:
                if not isinstance(value, bool):
                    self.error(f"{key} in {path} must be true or false, not {value!r}.")
                if value or isinstance(action, argparse.BooleanOptionalAction):
                    words.append(flag if value else action.option_strings[1])  # the second is --no-FLAG
            elif action.nargs in ("+", "*") and isinstance(value, list):
                words += [flag, *map(_word, value)]
            else:
                values = value if flag in self.repeatable and isinstance(value, list) else [value]
                words += [f"{flag}={_word(item)}" for item in values]
        return words


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def json_or_text(word: str) -> Any:
    try:
        return json.loads(word)
    except (ValueError, RecursionError):
        return word


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _read_yaml(path: Path) -> list[tuple[str, Any, Any]]:
    """For each key with a value: the key, the parsed value, and the value with its scalars left as text."""
    import yaml

    try:
        data = path.read_bytes()
        content, raw = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
        _word(content)  # a flag is text, so this refuses what JSON cannot hold
    except (OSError, yaml.YAMLError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"The config file {path} cannot be read: {one_line(error)}") from None
    if not isinstance(content, dict | None):
        raise ValueError(f"The config file {path} must hold lines such as `max-model-len: 4096`.")
    return [(str(key), value, raw.get(key, value)) for key, value in (content or {}).items() if value is not None]
