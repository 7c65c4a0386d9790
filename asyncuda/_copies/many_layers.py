"""A quick way for `index=` over many arrays of one layout, such as the layers of a model's cache.

The first pair takes the general way, and what was checked for it holds for the rest.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray, block_of, is_freed, layout_of, owner_of, ptr_of
from .._engine import address

_FEWEST = 4


def are_alike(devices: list[Any], hosts: list[Any], *, up: bool) -> bool:
    """Whether they differ only in address, and no two of those that are written lie together."""
    if len(devices) < _FEWEST or {*map(type, devices)} != {DeviceArray}:
        return False
    if {*map(type, hosts)} != {np.ndarray} or hosts[0].dtype.names is not None:
        return False
    device, host = devices[0], hosts[0]
    for each in devices:
        if layout_of(each) is not layout_of(device) or owner_of(each) is not owner_of(device):
            return False
        if is_freed(each) or block_of(each).is_read_only or block_of(each).map_failure:
            return False
    for each in hosts:
        if each.dtype is not host.dtype or each.shape != host.shape or not each.flags.carray:
            return False
    if up:
        whole = layout_of(device).region(ptr_of(device))
        starts, span = [ptr_of(each) for each in devices], whole.stop - whole.start
    else:
        starts, span = list(map(address, hosts)), host.nbytes
    return span > 0 and all(later - start >= span for start, later in pairwise(sorted(starts)))
