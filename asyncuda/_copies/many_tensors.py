"""A quick way for the plain tensors of a big structure, such as a `state_dict`.

They count as one set of bytes, which is checked and ordered once. One by one, each would cost the
loop three times as much.
"""

from collections import Counter
from typing import Any

import numpy as np

from .._engine import flat_address
from .._engine.steps import segment
from .._interop.foreign import Foreign
from .._interop.pytorch import Flat, describe_flat
from .._layout.region import Scattered
from .._ordering.dependencies import OVERWRITE
from .builder import CopyBuilder

_FEWEST = 8


class ManyTensors:
    def __init__(self, builder: CopyBuilder, foreign: Foreign) -> None:
        self._builder = builder
        self._foreign = foreign

    def upload_to(self, sources: list[Any], outs: list[Any]) -> set[int]:
        """Upload those that it can. Returns their positions."""
        if len(sources) < _FEWEST or not self._builder.is_plain():
            return set()
        on_device, on_host = self._foreign.flat_tensors(outs), _flat_on_host(sources)
        # Leaves that share an `out`, as tied weights do, are left to the general way.
        uses = Counter(each and each[0] for each in on_device)
        pairs = {
            position: (device, host)
            for position, (device, host) in enumerate(zip(on_device, on_host, strict=True))
            if device and host and device[2:4] == host[2:4] and uses[device[0]] == 1
        }
        if len(pairs) < _FEWEST:
            return set()
        devices, hosts = (list(side) for side in zip(*pairs.values(), strict=True))
        written = _region_of(devices)
        if _overlaps_itself(written):
            return set()
        builder, steps = self._builder, self._builder.steps
        builder.claim(written, writes=True)
        block = self._foreign.scattered(written, devices, builder.mark)
        steps.accesses.append((block, None, OVERWRITE))
        steps.keep.append(hosts)
        steps.up += [segment(device[0], host[0], host[1]) for device, host in pairs.values()]
        return set(pairs)


def _flat_on_host(values: list[Any]) -> list[Flat | None]:
    found = describe_flat(values, None)
    for position, a in enumerate(values):
        if type(a) is np.ndarray and a.dtype.isbuiltin and a.size:
            address = 0 if a.dtype.hasobject else flat_address(a)
            found[position] = (address, a.nbytes, a.shape, a.dtype, a) if address else None
    return found


def _region_of(arrays: list[Flat]) -> Scattered:
    starts, sizes = (np.array([each[field] for each in arrays], np.int64) for field in (0, 1))
    return Scattered(starts, starts + sizes)


def _overlaps_itself(region: Scattered) -> bool:
    (starts, stops), merged = region.spans, region.runs()
    return bool((stops - starts).sum() != (merged.stops - merged.starts).sum())
