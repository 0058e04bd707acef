"""An argument parser whose errors are one line."""

import argparse
from typing import Any, NoReturn

from ..config.errors import ConfigError


class Parser(argparse.ArgumentParser):
    """The parser of one subcommand."""

    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        prog = prog if prog.startswith("tn-lightning") else f"tn-lightning {prog}"
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see {self.prog} --help.")
