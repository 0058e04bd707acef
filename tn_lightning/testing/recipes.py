"""The contract check for recipes."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

from .. import registry
from ..config import Experiment, merge, read
from ..recipes import Recipe
from ..runs.run import Run
from .promises import promise, require, same, sandbox
from .resume import check_resume

_SHORT: dict[str, Any] = {
    "max_steps": 3,
    "limit_val_batches": 2,
    "limit_test_batches": 2,
    "accelerator": "cpu",
    "devices": 1,
    "strategy": "auto",
}


def check_recipe(recipe: type[Recipe] | str, changes: Mapping[str, Any] | None = None) -> None:
    """Check that a few steps of a recipe run and report, repeat from the saved config, and resume exactly.

    Args:
        recipe: The class, or the name of an installed recipe.
        changes: Laid over its config, such as the path of a small dataset.
    """
    recipe = registry.load("recipes", recipe) if isinstance(recipe, str) else recipe
    with sandbox() as folder, contextlib.redirect_stdout(io.StringIO()):
        with promise("A recipe must have a docstring, and a config that is right"):
            require(recipe.__doc__, "it has no docstring")
            config = merge(read(recipe.config_path()), changes or {})
            Experiment(config)
        short = {"trainer": _SHORT | {"default_root_dir": str(folder), "enable_progress_bar": False}}
        with promise("A recipe must train, test and report"):
            first = Run("run", merge(config, short))
            first.recipe = recipe()
            first.execute()
            report = first.recipe.report(first.engine, first.data)
            require(isinstance(report, str), f"its report is {report!r:.80}, not text")
        with promise("Running the saved config must give the same weights"):
            second = Run("fit", read(first.folder.config))
            second.execute()
            same(second.engine.state_dict(), first.engine.state_dict(), where="state_dict")
    check_resume(lambda: Experiment(config).build(), **_SHORT)
