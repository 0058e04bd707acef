"""Truncated BPTT over a loader of whole, padded or packed batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from .._internal.distributed import world_size
from .._internal.splits import Fingerprint
from .._internal.tree import map_tensors, tensors
from ..data.behind import fingerprints_behind
from .chunk import Chunk
from .loading.sequence import FIELDS, NO_PLACE_FOR_IT


class SplitInTime:
    """Wraps a loader of whole sequences, and yields each of its batches as successive `Chunk`s.

    Rows are sorted by length, and those that have ended are left off. Sequences are numbered in the order in
    which the loader gives them. How many chunks will come is not known ahead, so this has no length.

    Args:
        loader: Yields `(input, target)`, `(input, target, lengths)` or mappings with "input", "target" or
            "label", and optionally "lengths" and "mask". Each is a padded tensor or a PackedSequence. A
            target of one dimension is a label.
        chunk: Steps in a chunk.
        batch_first: Whether padded tensors are (B, T, ...), as torch's default collation makes them, or
            (T, B, ...), as `pad_sequence` does. Without it, the axes are told from `lengths`.

    Example:
        >>> batch = {"input": torch.tensor([[1, 2, 3], [4, 5, 0]]), "lengths": [3, 2]}
        >>> [chunk.input.T.tolist() for chunk in tnl.SplitInTime([batch], chunk=2)]
        [[[1, 2], [4, 5]], [[3, 0]]]
    """

    def __init__(self, loader: Iterable[Any], chunk: int, *, batch_first: bool | None = None) -> None:
        if chunk < 1:
            raise ValueError(f"SplitInTime: chunk is {chunk}; give a whole number of 1 or more.")
        self.loader, self.chunk, self.batch_first = loader, chunk, batch_first
        self.sequences = 0
        # Lightning tells these the epoch.
        self.sampler = getattr(loader, "sampler", None)
        self.batch_sampler = getattr(loader, "batch_sampler", None)

    def split_fingerprints(self) -> list[Fingerprint]:
        """Return a fingerprint of each split behind the loader."""
        return fingerprints_behind(self.loader)

    def __iter__(self) -> Iterator[Chunk]:
        if world_size() > 1:
            raise ValueError(
                "SplitInTime cannot give several processes equal numbers of chunks, so they would hang; use "
                "SequenceDataModule, which shares out the lanes."
            )
        self.sequences = 0
        for batch in self.loader:
            whole, lengths = self._whole(batch, self.sequences)
            self.sequences += len(lengths)
            for start in range(0, longest := int(lengths[0]), self.chunk):
                rows = int((lengths > start).sum())
                # Batch normalization has no statistics of a single position, so that gets an idle step.
                stop = max(longest, start + 2) if rows == 1 else longest
                part = slice(start, min(start + self.chunk, stop)), slice(rows)
                yield Chunk(map_tensors(lambda field, part=part: field[part].contiguous(), whole))  # type: ignore[misc]

    def _whole(self, batch: Any, first_id: int) -> tuple[dict[str, Any], Tensor]:
        """Return a batch as one long chunk, with its rows' lengths, the longest first."""
        fields, lengths = self._time_major(batch)
        steps, rows = tensors(fields["input"])[0].shape[:2]
        if lengths.shape != (rows,) or lengths.min() < 0 or lengths.max() > steps:
            raise ValueError(
                f"SplitInTime: the lengths {lengths.tolist()} do not fit {rows} rows of {steps} steps; check "
                "them, and `batch_first`."
            )
        time = torch.arange(steps)[:, None]
        present = time < lengths
        mask, target = present, fields.get("target")
        if "label" in fields:
            mask = time == lengths - 1
            target = map_tensors(lambda label: label.expand(steps, *label.shape), fields["label"])
        if "mask" in fields:
            mask = mask & fields["mask"].bool().cpu()
        if any(each.shape[:2] != (steps, rows) for each in tensors([fields["input"], target])):
            shapes = [tuple(each.shape) for each in tensors([fields["input"], target])]
            raise ValueError(
                f"SplitInTime: the fields have the time-major shapes {shapes}, which disagree; one value for "
                'each sequence goes under "label".'
            )

        def blank(field: Tensor) -> Tensor:
            """Padding may hold anything, such as NaN or an index outside the vocabulary."""
            return field.masked_fill(~present.to(field.device).view(steps, rows, *[1] * (field.ndim - 2)), 0)

        whole = {"input": map_tensors(blank, fields["input"]), "target": target, "mask": mask}
        whole["reset"] = present & (time == 0)
        lengths, order = lengths.sort(descending=True, stable=True)
        ids = torch.where(present, first_id + torch.arange(rows), -1)[:, order]
        whole = map_tensors(lambda field: _with_idle_step(field[:, order], 0), whole)
        return whole | {"sequence_id": _with_idle_step(ids, -1)}, lengths

    def _time_major(self, batch: Any) -> tuple[dict[str, Any], Tensor]:
        if isinstance(batch, Tensor | PackedSequence):
            batch = [batch]
        names = itertools.chain(("input", "target", "lengths"), map("item {}".format, itertools.count(3)))
        fields = dict(batch if isinstance(batch, Mapping) else zip(names, batch, strict=False))
        if isinstance(fields.get("target"), Tensor) and fields["target"].ndim == 1:
            fields["label"] = fields.pop("target")
        lengths = fields.pop("lengths", None)
        for key in [key for key in ("input", "target", "mask") if fields.get(key) is not None]:
            if isinstance(fields[key], PackedSequence):
                fields[key], lengths = pad_packed_sequence(fields[key])
            elif self._is_batch_first(tensors(fields[key])[0], lengths):
                fields[key] = map_tensors(lambda field: field.transpose(0, 1), fields[key])
        steps, rows = tensors(fields["input"])[0].shape[:2]
        timed = (rows, steps) if self.batch_first else (steps, rows)
        for key, value in fields.items():
            if key not in FIELDS and (
                isinstance(value, PackedSequence) or any(each.shape[:2] == timed for each in tensors(value))
            ):
                raise ValueError(
                    f"SplitInTime: the batch has a value for each step in {[key]}, {NO_PLACE_FOR_IT}."
                )
        return fields, torch.as_tensor([steps] * rows if lengths is None else lengths, device="cpu")

    def _is_batch_first(self, field: Tensor, lengths: Any) -> bool:
        if self.batch_first is None and lengths is not None and field.shape[0] != field.shape[1]:
            self.batch_first = len(lengths) == field.shape[0]
        if self.batch_first is None:
            raise ValueError(
                f"SplitInTime cannot tell which axis of {tuple(field.shape)} is time; pass batch_first=True "
                "or False."
            )
        return self.batch_first


def _with_idle_step(field: Tensor, value: int) -> Tensor:
    return torch.cat([field, torch.full_like(field[:1], value)])
