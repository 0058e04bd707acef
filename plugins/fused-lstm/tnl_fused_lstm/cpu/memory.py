"""The memory that kernels work on: checked addresses, and buffers.

Large buffers are reused. Fresh ones cost a page fault for every 4 KiB, which rivals the arithmetic.
"""

import bisect
import math
import threading
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_SMALL = 1 << 15  # Floats. The system's allocator already reuses less.
_LARGE = 1 << 20  # Floats. From here on, NumPy asks Linux for huge pages.
_ALIGNMENT = 16
_free: list[np.ndarray] = []
_returned: deque[np.ndarray] = deque()  # Filled by finalizers, which can run anywhere and so take no lock.
_lock = threading.Lock()


def address(tensor: Tensor | None, *shape: int) -> int:
    """Return the address of a tensor after checking everything that the kernels assume of it."""
    if tensor is None:
        return 0
    start = tensor.data_ptr()
    plain = tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()
    if tensor.shape != shape or not plain or not start or start % 4:
        raise ValueError(
            f"The fused backend needs a contiguous float32 CPU tensor of shape {shape} here, but got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}; was a parameter replaced?"
        )
    return start // 4


def borrow(size: int) -> Tensor:
    """Return `size` uninitialised floats that start a cache line. They return once the tensor is freed.

    If no free buffer is large enough, all are let go, so there are never more than were in use at once.
    """
    # The lock is never waited for: in a forked process, the thread that held it is gone.
    if size < _SMALL or not _lock.acquire(blocking=False):
        return torch.empty(size, dtype=torch.float32, device="cpu")
    try:
        while _returned:
            bisect.insort(_free, _returned.pop(), key=len)
        fitting = bisect.bisect_left(_free, size + _ALIGNMENT, key=len)
        if fitting < len(_free):
            buffer = _free.pop(fitting)
        else:
            _free.clear()
            # Room to grow, for batches that vary a little. Pages that are never touched take no memory.
            buffer = np.empty(math.ceil(1.25 * size), np.float32)
    finally:
        _lock.release()
    view = _aligned(buffer, size)
    weakref.finalize(view, _returned.append, buffer).atexit = False
    return torch.from_numpy(view)


def fresh(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return an uninitialised tensor for the caller to keep. A large one comes from NumPy, in huge pages."""
    size = math.prod(shape)
    if size < _LARGE:
        return like.new_empty(shape)
    return torch.from_numpy(_aligned(np.empty(size + _ALIGNMENT, np.float32), size).reshape(shape))


def _aligned(buffer: np.ndarray, size: int) -> np.ndarray:
    start = -buffer.ctypes.data // 4 % _ALIGNMENT
    return buffer[start : start + size]


def release_memory() -> None:
    """Hand the buffers that are kept between calls back to the system."""
    with _lock:
        _returned.clear()
        _free.clear()
