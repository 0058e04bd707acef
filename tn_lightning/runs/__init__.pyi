from .trained import load as load
from .trained import load_data as load_data
