"""A map-style dataset of another library as a source."""

from collections.abc import Sequence
from typing import Any

from ..dataset import Dataset
from ..request import ReadRequest


class AdaptedDataset(Dataset):
    """A torch, torchvision or Hugging Face dataset as a source. `as_dataset` and the wrappers build it.

    Attributes:
        dataset: The adapted object.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def size(self) -> int:
        return len(self.dataset)

    def get(self, index: int) -> Any:
        return self.dataset[index]

    def read_request(self, request: ReadRequest) -> Any:
        indices = request.indices.tolist()
        if request.form != "views" and (get_items := getattr(self.dataset, "__getitems__", None)):
            return request.deliver(list(request.call(self, get_items, indices)))
        return request.deliver(request.map(self, self.dataset.__getitem__, indices))

    def _pass_down(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if callable(method := getattr(self.dataset, name, None)):
            return method(*args, **kwargs)
        return super()._pass_down(name)

    def _repr_details(self) -> Sequence[str]:
        return (type(self.dataset).__name__,)
