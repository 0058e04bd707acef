from .file_views import JsonView as JsonView
from .file_views import StatusView as StatusView
from .file_views import TextView as TextView
from .log import Log as Log
from .remote.client import RemoteLog as RemoteLog
from .tensorboard_view import TensorBoardView as TensorBoardView
from .view import LogView as LogView
from .view import Record as Record
