"""All that follows from the layouts of a call's arrays is worked out once, and kept as a plan."""

from typing import Any

import numpy as np

from .._arrays.layout import Layout, array_layout, offsets_of
from .._util import MiB

_MOST_PLANS, _MOST_ARRAYS = 128, 1024  # A call of more arrays than that is planned each time.
_LARGEST_PACKED = MiB


class Plan:
    """For contiguous arrays, in native byte order."""

    __slots__ = ("_kept", "layouts", "nbytes", "offsets", "packed", "sizes", "span")

    def __init__(self, layouts: list[Layout], kept: object) -> None:
        self._kept = kept
        self.layouts = [array_layout(each.dtype, each.shape) for each in layouts]  # Of new arrays.
        self.sizes = [each.nbytes for each in layouts]
        self.nbytes, self.span = sum(self.sizes), sum(each.block_bytes for each in layouts)
        # Small new arrays lie side by side, so that they cross as one copy.
        small = [at for at, size in enumerate(self.sizes) if size <= _LARGEST_PACKED]
        self.packed = small if len(small) > 1 else []
        self.offsets = offsets_of(layouts[at] for at in small)


class PlanCache(dict[bytes, Plan]):
    """By the signatures that `flatten` gives for the source and for `out`.

    Those name dtypes and layouts by their addresses, so a plan keeps them alive.
    """

    def add(self, key: bytes, sources: list[Any], outs: list[Any] | None) -> Plan | None:
        """It takes what `flatten` gives as kinds. None if no plan suits them."""
        kinds = [*sources, *(outs or ())]
        kept = [each.dtype if type(each) is np.ndarray else each for each in kinds]
        dtypes = [each.dtype for each in kinds]
        # Records may hide fields, or be renamed.
        if any(each.names is not None or each.hasobject or not each.isnative for each in dtypes):
            return None
        if not all(each.is_flat if type(each) is Layout else each.nbytes for each in kinds):
            return None
        pairs = zip(sources, outs or (), strict=False)
        if any(one.shape != other.shape or one.dtype != other.dtype for one, other in pairs):
            return None
        plan = Plan([array_layout(each.dtype, each.shape) for each in sources], kept)
        # An unpickled array has a dtype of its own, which will not be seen again.
        if len(sources) <= _MOST_ARRAYS and all(each.isbuiltin for each in dtypes):
            if len(self) >= _MOST_PLANS:
                del self[next(iter(self))]
            self[key] = plan
        return plan
