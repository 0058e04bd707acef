"""The commands `run`, `fit`, `validate`, `test` and `predict`."""

import argparse
import contextlib
import functools
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from .. import registry
from ..config import flags, yaml_files
from ..config.errors import ConfigError
from ..config.tree import merge
from ..runs import console
from .parser import Parser
from .startup import preload

_SUFFIXES = (".yaml", ".yml", ".json")
_CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")
_EPILOG = """\
RUN is a run's folder, ROOT/NAME for its newest run, or a checkpoint in a run's folder.

Any key of the config is also a flag, and later ones win:
  --data.path FILE  --trainer.max_steps 100  --trainer.default_root_dir DIR
  --model.optimizer sgd  --model.optimizer.lr 0.1  --trainer.callbacks+ histograms
  --trainer.devices 2 --trainer.strategy ddp  --seed_everything 1
  --ckpt_path FILE (restore all of it)  --weights FILE (start from its weights alone)"""


def _parser(command: str) -> argparse.ArgumentParser:
    parser = Parser(
        command,
        usage="%(prog)s [RECIPE|FILE|RUN] [--config FILE] [--KEY VALUE] ...",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    add = functools.partial(parser.add_argument, action="store_true")
    add("-h", "--help", help="show this help")
    add("--print_config", "--print-config", help="print the config with every default, and stop")
    if command in ("run", "fit"):
        add("--resume", help="continue RUN, or the newest run of this experiment, or else start one")
    return parser


def main(command: str, argv: list[str], cleanup: contextlib.ExitStack) -> int:
    """Run one command on a recipe or on config files. `cleanup` is closed once any mistake is printed."""
    parser = _parser(command)
    options, rest = parser.parse_known_args(argv)
    sys.path.append(os.getcwd())
    training, resume = command in ("run", "fit"), getattr(options, "resume", False)
    recipes = [entry.name for entry in registry.entries("recipes")]
    base: dict[str, Any] = {}
    about, first = f"Recipes: {', '.join(recipes)}", rest.pop(0) if rest and rest[0][:1] != "-" else ""
    if _is_config(first):
        rest = ["--config", first, *rest]
    elif first not in recipes and (os.path.lexists(first) or os.sep in first or first.endswith(".ckpt")):
        preload()
        from ..runs.folder import RunFolder

        run = RunFolder.at(first)
        base, resume = yaml_files.read(run.config), resume and run
        rest = rest if training else ["--ckpt_path", first, *rest]
        sys.path.append(base.get("provenance", {}).get("directory", ""))
    elif first:
        recipe = registry.load("recipes", first)
        base = {"name": first.rpartition(":")[2], **yaml_files.read(recipe.config_path()), "recipe": first}
        about = f"{inspect.getdoc(recipe)}\n\n{recipe.config_path().read_text('utf-8')}"
    if options.help:
        console.say(f"{parser.format_help()}\n{about}")
        return 0
    changes, files = flags.changes(rest), flags.files(rest)
    if not base and not files and not any("model" in change for change in changes):
        raise ConfigError(f"{command} needs --config FILE, or a recipe: {', '.join(recipes)}.")
    if files and not base:
        base = {"name": Path(files[0]).stem}
    # The saved config lies elsewhere, and must still find the modules that lie beside these.
    beside = {Path(file).expanduser().resolve().parent for file in files} - {Path.cwd()}
    changes += [{"import_from+": str(each)} for each in sorted(beside) if any(each.glob("*.py"))]

    preload()
    from ..config.experiment import Experiment
    from ..runs.processes import torch_restored
    from ..runs.run import Run
    from ..runs.signals import Stopped

    cleanup.enter_context(console.quiet())
    cleanup.enter_context(torch_restored())
    config = functools.reduce(merge, changes, merge({}, base))
    if options.print_config:
        console.say(yaml_files.dump(Experiment(config).dump()).rstrip())
        return 0
    try:
        Run(command, config, resume, [command, *argv]).execute()
    except Stopped as stop:
        return stop.status
    return 0


def _is_config(word: str) -> bool:
    """Return whether a word names a config: by its suffix, or as the path of a file that is no checkpoint."""
    is_file = os.sep in word and os.path.exists(word) and not os.path.isdir(word)
    return word.lower().endswith(_SUFFIXES) or (is_file and not word.endswith(_CHECKPOINT_SUFFIXES))
