from .backtest import Backtest as Backtest
from .datamodule import ForecastDataModule as ForecastDataModule
from .dataset import SeriesDataset as SeriesDataset
from .engine import ForecastEngine as ForecastEngine
from .forecaster import Forecaster as Forecaster
from .network import ForecastNetwork as ForecastNetwork
from .quantiles import QuantileLoss as QuantileLoss
