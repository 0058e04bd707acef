"""The Engine: a LightningModule with Torchnet's hooks, meters, exact resume and TensorBoard output."""

from .engine import Engine
from .histograms import Histograms
from .hooks import HookCallback
from .loss import Loss, ModelLoss
from .optim import OptimEngine, SGDEngine
from .state import State

__all__ = ["Engine", "Histograms", "HookCallback", "Loss", "ModelLoss", "OptimEngine", "SGDEngine", "State"]
