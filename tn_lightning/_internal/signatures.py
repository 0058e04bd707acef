"""Reading the signatures of users' functions."""

import inspect
import sys
from collections.abc import Callable


def signature(function: Callable[..., object]) -> inspect.Signature:
    """Return `inspect.signature`, also where an annotation names what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
