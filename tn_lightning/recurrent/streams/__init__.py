"""Running a trained network on streams that come, pause and go."""

from .streams import Streams

__all__ = ["Streams"]
