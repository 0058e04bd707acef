"""Datasets, transforms, archives and iterators. Importing this package does not import Lightning."""

from . import fingerprints as fingerprints
from . import transforms
from .archive.index import ArchiveError
from .archive.reader import IndexedDataset, IndexedDatasetReader
from .archive.writer import IndexedDatasetWriter
from .dataset import Dataset, as_dataset
from .loading.iterator import DatasetIterator
from .loading.parallel import ParallelDatasetIterator
from .request import ReadRequest
from .sources import torch_adapter as torch_adapter
from .sources.table import ListDataset, TableDataset
from .sources.tensor import TensorDataset
from .wrappers.balance import BalanceDataset
from .wrappers.base import WrapperDataset
from .wrappers.batch import BatchDataset, CoroutineBatchDataset
from .wrappers.concat import ConcatDataset
from .wrappers.filter import FilterDataset
from .wrappers.period import PeriodDataset
from .wrappers.sampling import ResampleDataset, ShuffleDataset
from .wrappers.split import SplitDataset
from .wrappers.transform import TransformDataset

__all__ = [
    "ArchiveError",
    "BalanceDataset",
    "BatchDataset",
    "ConcatDataset",
    "CoroutineBatchDataset",
    "Dataset",
    "DatasetIterator",
    "FilterDataset",
    "IndexedDataset",
    "IndexedDatasetReader",
    "IndexedDatasetWriter",
    "ListDataset",
    "ParallelDatasetIterator",
    "PeriodDataset",
    "ReadRequest",
    "ResampleDataset",
    "ShuffleDataset",
    "SplitDataset",
    "TableDataset",
    "TensorDataset",
    "TransformDataset",
    "WrapperDataset",
    "as_dataset",
    "transforms",
]
