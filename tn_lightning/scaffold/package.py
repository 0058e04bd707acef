"""Fill in the templates."""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from .. import registry
from ..config.errors import ConfigError

_NOUNS = {
    "criteria": "Criterion",
    "datamodules": "DataModule",
    "log_views": "View",
    "lstm_backends": "Backend",
}


def write_package(name: str, kinds: Sequence[str], folder: Path) -> None:
    """Write an installable package with a README, and a working plugin and its tests for each kind.

    Raises:
        ConfigError: If the name is unfit or taken, or the folder holds anything. Nothing is written then.
    """
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 50:
        raise ConfigError(f"{name!r} is no name for a plugin; use lower-case letters, digits and '-'.")
    distribution, package = registry.normalised(f"{registry.CORE}-{name}"), f"tnl_{name.replace('-', '_')}"
    for entry in registry.entries():
        if (entry.kind in kinds and entry.name == name) or entry.distribution == distribution:
            raise ConfigError(f"{name!r} is taken by {entry.distribution}; choose another name.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists already; choose another name, or give --folder.")

    def write(path: str, template: str, **fields: str) -> None:
        text = (resources.files(__package__) / "templates" / f"{template}.template").read_text("utf-8")
        filled = Template(text).substitute(fields, name=name, distribution=distribution, package=package)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(filled, "utf-8")

    write(f"{package}/__init__.py", "package.py")  # A lone plugin takes its place.
    entry_points = []
    for kind in kinds:
        module, file = (f"{package}.{kind}", kind) if len(kinds) > 1 else (package, "__init__")
        fields = {"kind": kind, "module": module, "Class": _class_name(name, kind)}
        write(f"{package}/{file}.py", f"{kind}.py", **fields)
        write(f"tests/test_{module.replace('.', '_')}.py", "test.py", **fields)
        if kind == "recipes":
            write(f"{package}/config.yaml", "config.yaml", **fields)
        entry_points.append(
            f'[project.entry-points."tn_lightning.{kind}"]\n{name} = "{module}:{fields["Class"]}"'
        )
    write("pyproject.toml", "pyproject.toml", entry_points="\n\n".join(entry_points))
    write("README.md", "README.md", kinds=" and the ".join(kinds))


def _class_name(name: str, kind: str) -> str:
    """The noun keeps a name such as "path" or "none" from hiding an import or a keyword."""
    words, noun = re.sub("[-_]", "", name.title()), _NOUNS.get(kind, kind.removesuffix("s").title())
    return words if words.endswith(noun) and words != noun else f"{words}{noun}"
