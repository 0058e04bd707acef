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
from ..runs.folder import RunFolder
from .parser import Parser

_SUFFIXES = (".yaml", ".yml", ".json")
_EPILOG = """\
Any key of the config is also a flag, and later ones win:
  --data.path FILE  --trainer.max_steps 100  --trainer.default_root_dir DIR
  --model.optimizer sgd  --model.optimizer.lr 0.1  --trainer.callbacks+ histograms
  --trainer.devices 2 --trainer.strategy ddp  --seed_everything 1
  --ckpt_path FILE (restore all of it)  --weights FILE (start from its weights alone)"""


def _parser(command: str) -> argparse.ArgumentParser:
    first = "RECIPE|FILE" if command == "run" else "--config FILE"
    parser = Parser(
        command,
        usage=f"%(prog)s {first} [--config FILE] [--KEY VALUE] ...",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    add = functools.partial(parser.add_argument, action="store_true")
    add("-h", "--help", help="show this help")
    add("--print_config", "--print-config", help="print the config with every default, and stop")
    if command in ("run", "fit"):
        add("--resume", help="continue the newest run from its newest whole checkpoint, or else start one")
    return parser


def main(command: str, argv: list[str], cleanup: contextlib.ExitStack) -> int:
    """Run one command on a recipe or on config files. `cleanup` is closed once any mistake is printed."""
    parser = _parser(command)
    options, rest = parser.parse_known_args(argv)
    base: dict[str, Any] = {}
    about = ""
    if rest and not rest[0].startswith("-"):
        if command not in ("run", "fit") and (config := RunFolder(Path(rest[0])).config).is_file():
            rest[:1] = ["--config", str(config), "--ckpt_path", rest[0]]
        elif rest[0].lower().endswith(_SUFFIXES) or os.sep in rest[0]:
            rest.insert(0, "--config")
        else:
            name = rest.pop(0)
            recipe = registry.load("recipes", name)
            base = {"name": name.rpartition(":")[2], **yaml_files.read(recipe.config_path()), "recipe": name}
            about = f"{inspect.getdoc(recipe)}\n\n{recipe.config_path().read_text('utf-8')}"
    recipes = ", ".join(entry.name for entry in registry.entries("recipes"))
    if options.help:
        console.say(f"{parser.format_help()}\n{about or f'Recipes: {recipes}'}")
        return 0
    changes, files = flags.changes(rest), flags.files(rest)
    if not base and not files and not any("model" in change for change in changes):
        raise ConfigError(f"{command} needs --config FILE, or a recipe: {recipes}.")
    if files and not base:
        base = {"name": Path(files[0]).stem}
    sys.path.append(os.getcwd())
    # The saved config lies elsewhere, and must still find the modules that lie beside these.
    beside = {Path(file).expanduser().resolve().parent for file in files} - {Path.cwd()}
    changes += [{"import_from+": str(each)} for each in sorted(beside) if any(each.glob("*.py"))]

    from ..config.experiment import Experiment
    from ..runs.processes import torch_restored
    from ..runs.run import Run

    cleanup.enter_context(console.quiet())
    cleanup.enter_context(torch_restored())
    if options.print_config:
        console.say(yaml_files.dump(Experiment(functools.reduce(merge, changes, base)).dump()).rstrip())
    else:
        Run(command, base, changes, getattr(options, "resume", False)).execute()
    return 0
