"""The native engine, its settings, and the records that it takes and gives."""

from ._native import ENTRY_POINTS as ENTRY_POINTS
from ._native import FATAL_CODES as FATAL_CODES
from ._native import HIGH as HIGH
from ._native import LOW as LOW
from ._native import MADV_POPULATE_WRITE as MADV_POPULATE_WRITE
from ._native import NORMAL as NORMAL
from ._native import Engine as Engine
from ._native import Exporter as Exporter
from ._native import Lease as Lease
from ._native import NumpyHeap as NumpyHeap
from ._native import WakeupFd as WakeupFd
from ._native import address as address
from ._native import advise as advise
from ._native import demangle as demangle
from ._native import end_numpy_handler as end_numpy_handler
from ._native import fill as fill
from ._native import first_changed as first_changed
from ._native import flat_address as flat_address
from ._native import flatten as flatten
from ._native import get_numpy_handler as get_numpy_handler
from ._native import is_free as is_free
from ._native import read_capsule as read_capsule
from ._native import set_numpy_handler as set_numpy_handler
