"""Hold a run's folder for as long as the run lasts."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ..config.errors import ConfigError, blame, is_mistake
from . import processes
from .console import say
from .folder import RunFolder

_PATIENCE = 8.0  # The workers of a killed run hold its lock for up to 5 s.


@contextlib.contextmanager
def claim(parent: Path, earlier: RunFolder | None, has_begun: Callable[[], bool]) -> Iterator[RunFolder]:
    """Yield to every process the same folder, locked against other runs.

    Args:
        parent: Where a new folder is made.
        earlier: A folder to go on in instead. Its torn checkpoints are set aside.
        has_begun: Whether there is anything to keep. Until then, a mistake takes a new folder away again.
    """
    made: list[Path] = []

    def choose() -> str:
        if earlier is None:
            with blame("trainer.default_root_dir"):
                missing = [each for each in (parent, *parent.parents) if not each.exists()]
                made.extend([RunFolder.new(parent).path, *missing])
        folder = earlier or RunFolder(made[0])
        try:
            held.enter_context(FileLock(folder.path / ".lock", timeout=_PATIENCE))
        except Timeout:
            raise ConfigError(f"{folder.path} is in use by a run that is still going.") from None
        for torn in folder.set_aside_torn():
            say(f"Skipping {torn}, which is damaged.")
        return str(folder.path)

    try:
        with contextlib.ExitStack() as held:
            # Only the first process writes, so a new folder's number matters little to the others.
            guess = earlier.path if earlier else parent / "version_0"
            yield RunFolder(Path(processes.agree(choose, str(guess), is_sure=earlier is not None)))
    except Exception as error:
        if made and is_mistake(error) and not has_begun():
            with contextlib.suppress(OSError):
                shutil.rmtree(made[0])
                for folder in made[1:]:
                    folder.rmdir()
        raise
