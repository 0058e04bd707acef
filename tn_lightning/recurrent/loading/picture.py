"""Drawing a lane schedule."""

import numpy as np

from .schedule import Lane

_COLOURS = np.array(
    [(68, 119, 170), (102, 204, 238), (34, 136, 51), (204, 187, 68), (238, 102, 119), (170, 51, 119)],
    np.uint8,
)
_WIDTH, _HEIGHT = 360, 256
_MOST_LANES, _MOST_CHUNKS = 64, 6


def schedule_picture(lanes: list[Lane], chunk: int) -> np.ndarray:
    """Draw lanes as rows, sequences as coloured bars, idle steps in white, and chunk boundaries in black.

    Of a long epoch the first and last chunks are shown, with a grey band for those between.
    """
    chunks = max(-(-int(lane.start[-1] + lane.length[-1]) // chunk) for lane in lanes)
    shown = list(range(chunks)) if chunks <= _MOST_CHUNKS else [*range(4), *range(chunks - 2, chunks)]
    width = _WIDTH // len(shown)
    steps = np.concatenate([number * chunk + np.arange(width) * chunk // width for number in shown])
    rows = []
    for number, lane in enumerate(lanes[:_MOST_LANES]):
        piece = np.maximum(lane.start.searchsorted(steps, side="right") - 1, 0)
        inside = (steps >= lane.start[piece]) & (steps < lane.start[piece] + lane.length[piece])
        rows.append(np.where(inside[:, None], _COLOURS[(piece + 2 * number) % len(_COLOURS)], 255))
    height = min(24, _HEIGHT // len(rows))
    pixels = np.repeat(np.stack(rows), height, axis=0).astype(np.uint8)
    pixels[height - 1 :: height] = 255
    pixels[:, ::width] = pixels[:, 1::width] = 0
    if chunks > _MOST_CHUNKS:
        pixels = np.insert(pixels, [4 * width] * 12, 200, axis=1)
    return pixels
