"""Import torch and Lightning for a command, which is most of a short one's time."""

import gc
import importlib
import multiprocessing
import sys

_HEAVY = "tn_lightning.runs.run"


def preload() -> None:
    """Import them without the garbage collector, and keep it off their objects, also at exit.

    That saves a third of the time. It comes before any object of the user's exists, so those are collected.
    """
    if "lightning" in sys.modules or not gc.isenabled():
        return
    # Python 3.14 forks workers from a server. Each would otherwise import Lightning again, in every epoch.
    multiprocessing.set_forkserver_preload(["__main__", _HEAVY])
    gc.disable()
    try:
        importlib.import_module(_HEAVY)
        gc.freeze()
    finally:
        gc.enable()
