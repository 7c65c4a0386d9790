"""The parts of a device that runs and graphs use."""

from dataclasses import dataclass

from .._copies.transfers import Transfers
from .._cuda.resources import Resources
from .._interop.foreign import Foreign
from .._memory.device_pool import DevicePool
from .._scheduler.scheduler import Scheduler
from .._turns.turns import Turns


@dataclass
class Services:
    scheduler: Scheduler
    resources: Resources
    pool: DevicePool
    foreign: Foreign
    transfers: Transfers
    turns: Turns
    handle: object  # Keeps the device open.
