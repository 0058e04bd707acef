"""The commands `plugins list`, `plugins check` and `plugins new`."""

import argparse
import json
import os
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from .. import registry
from .._internal.messages import suggest
from ..config.errors import TRACEBACK_VARIABLE, ConfigError, describe
from ..config.yaml_files import parse
from ..kinds import KINDS
from ..runs.console import say
from ..scaffold import write_package
from .parser import Parser
from .startup import preload


def _kind(word: str) -> str:
    """Take "log-view" or "criterion" for the kind, too."""
    word = word.replace("-", "_")
    for name in (word, f"{word}s", word.replace("criterion", "criteria")):
        if name in KINDS:
            return name
    raise registry.UnknownPluginError(f"--kind: no kind is called {word!r}; {suggest(word, KINDS)}")


def main(argv: list[str]) -> int:
    """List, check or start plugins."""
    parser = Parser("plugins", "List, check or start plugins.", epilog=f"Kinds: {', '.join(KINDS)}.")
    actions = parser.add_subparsers(required=True, metavar="list|check|new")

    def action(name: str, do: Callable[[argparse.Namespace], int], about: str) -> Callable[..., object]:
        subparser = actions.add_parser(name, help=about)
        subparser.set_defaults(do=do)
        return subparser.add_argument

    add = action("list", _list, "list the installed plugins, importing none")
    add("--kind", type=_kind, help="only this kind")
    add("--json", action="store_true", help="print a JSON list")

    add = action("check", _check, "run a plugin's contract check")
    add("name", metavar="NAME", help="a plugin, as NAME or DISTRIBUTION:NAME, or a whole distribution")
    add("--kind", type=_kind, help="only this kind")
    add("--arguments", default="{}", metavar="YAML", help="the plugin's arguments, as in '{path: data.npz}'")

    add = action("new", _new, "write a package with plugins and their tests")
    add("name", metavar="NAME", nargs="?", help="the plugins' short name, such as my-meter")
    add("--kind", nargs="+", action="extend", required=True, help=f"one or more of {', '.join(KINDS)}")
    add("--folder", type=Path, help="where to write it (default: ./NAME)")

    options = parser.parse_args(argv)
    return options.do(options)


def _list(options: argparse.Namespace) -> int:
    entries = registry.entries(options.kind)
    claims = Counter((entry.kind, entry.name) for entry in entries)
    fields = ("kind", "name", "distribution", "version", "value")
    if options.json:
        say(json.dumps([{name: getattr(entry, name) for name in fields} for entry in entries], indent=2))
        return 0
    rows = [tuple(map(str.upper, fields))]
    for entry in entries:
        clash = f"  (claimed twice: write {entry.full_name})" if claims[entry.kind, entry.name] > 1 else ""
        rows.append((entry.kind, entry.name, entry.distribution, entry.version, entry.value + clash))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    return 0


def _check(options: argparse.Namespace) -> int:
    name, entries = options.name, registry.entries(options.kind)
    chosen = [entry for entry in entries if name in (entry.name, entry.full_name)]
    chosen = chosen or [entry for entry in entries if entry.distribution == registry.normalised(name)]
    chosen = chosen or [registry.find(options.kind, name)]
    arguments = parse(options.arguments, "--arguments")
    if not isinstance(arguments, dict):
        raise ConfigError("--arguments: give a mapping, as in '{path: data.npz}'.")

    preload()
    from ..testing import check_plugin

    failures = 0
    for entry in chosen:
        try:
            check_plugin(entry.kind, entry.full_name, arguments)
        except (AssertionError, registry.PluginError) as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            failures += 1
            say(f"FAILED {entry.kind} {entry.full_name}: {describe(error)}")
        else:
            say(f"passed {entry.kind} {entry.full_name}")
    return int(failures > 0)


def _new(options: argparse.Namespace) -> int:
    name = options.name or options.kind.pop()  # As in `new --kind meters NAME`.
    kinds = dict.fromkeys(_kind(word) for words in options.kind for word in words.split(","))
    if not kinds:
        raise ConfigError("plugins new needs a name and a kind, as in: plugins new my-meter --kind meters.")
    folder = options.folder or Path(name)
    write_package(name, list(kinds), folder)
    path = shlex.quote(os.path.join(os.curdir, folder))
    say(f"Wrote {folder}. Next:\n  pip install -e {path} pytest\n  pytest {path}")
    say(f"  tn-lightning plugins check {name}")
    return 0
