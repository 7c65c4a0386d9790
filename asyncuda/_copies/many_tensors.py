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
from .._layout.layout import array_layout
from .._layout.region import Scattered
from .._ordering.dependencies import OVERWRITE, READ
from .._resources.host_memory import SLOW_TO_FREE
from .builder import CopyBuilder

_FEWEST = 8


class ManyTensors:
    def __init__(self, builder: CopyBuilder, foreign: Foreign) -> None:
        self._builder = builder
        self._foreign = foreign

    def to_new_arrays(self, leaves: list[Any], *, download: bool) -> dict[int, Any]:
        """Download or copy those that it can. Returns the new arrays by position."""
        builder, steps = self._builder, self._builder.steps
        found = self._foreign.flat_tensors(leaves) if self._applies(leaves) else []
        tensors = {position: each for position, each in enumerate(found) if each}
        arrays: dict[int, Any] = {}
        for position, (address, nbytes, shape, dtype, _) in tensors.items():
            layout = array_layout(dtype, tuple(shape))
            if download:
                host = arrays[position] = builder.new_host_array(layout)
                steps.down.append(segment(address, flat_address(host), nbytes))
            else:
                new = arrays[position] = builder.new_device_array(layout)
                steps.within.append(segment(new._ptr, address, nbytes))
        if tensors:
            self._access(_region_of(list(tensors.values())), list(tensors.values()), READ)
        return arrays

    def to_outs(self, sources: list[Any], outs: list[Any], *, up: bool) -> set[int]:
        """Upload or download those that it can. Returns their positions."""
        if not self._applies(sources):
            return set()
        on_device = self._foreign.flat_tensors(outs if up else sources)
        on_host = _flat_on_host(sources if up else outs, must_be_writable=not up)
        pairs = {
            position: (device, host)
            for position, (device, host) in enumerate(zip(on_device, on_host, strict=True))
            if device and host and device[2] == host[2] and device[3] is host[3]
        }
        # Leaves that share an `out`, as tied weights do, are left to the general way.
        starts = [each and each[0] for each in (on_device if up else on_host)]
        uses = Counter(starts)
        pairs = {position: pair for position, pair in pairs.items() if uses[starts[position]] == 1}
        if len(pairs) < _FEWEST:
            return set()
        devices, hosts = (list(side) for side in zip(*pairs.values(), strict=True))
        written = _region_of(devices if up else hosts)
        if _overlaps_itself(written):
            return set()
        builder, steps = self._builder, self._builder.steps
        builder.claim(written, writes=True)
        self._access(written if up else _region_of(devices), devices, OVERWRITE if up else READ)
        steps.keep.append(hosts)
        segments = [segment(device[0], host[0], host[1]) for device, host in pairs.values()]
        (steps.up if up else steps.down).extend(segments)
        return set(pairs)

    def _applies(self, leaves: list[Any]) -> bool:
        return len(leaves) >= _FEWEST and self._builder.is_plain()

    def _access(self, region: Scattered, tensors: list[Flat], mode: int) -> None:
        block = self._foreign.scattered(region, tensors, self._builder.mark)
        self._builder.steps.accesses.append((block, None, mode))


def _flat_on_host(values: list[Any], *, must_be_writable: bool) -> list[Flat | None]:
    """Big ones are left out, since an upload lets go of those on a thread."""
    found = describe_flat(values, None)
    for position, a in enumerate(values):
        if type(a) is np.ndarray and a.dtype.isbuiltin and (a.flags.carray or not must_be_writable):
            address = 0 if a.dtype.hasobject else flat_address(a)
            found[position] = (address, a.nbytes, a.shape, a.dtype, a) if address else None
    return [each if each and 0 < each[1] < SLOW_TO_FREE else None for each in found]


def _region_of(arrays: list[Flat]) -> Scattered:
    starts, sizes = (np.array([each[field] for each in arrays], np.int64) for field in (0, 1))
    return Scattered(starts, starts + sizes)


def _overlaps_itself(region: Scattered) -> bool:
    (starts, stops), merged = region.spans, region.runs()
    return bool((stops - starts).sum() != (merged.stops - merged.starts).sum())
