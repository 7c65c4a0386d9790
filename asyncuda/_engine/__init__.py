"""The native engine, and the records that it takes and gives.

An operation is a sequence of steps, each a tuple:

    (UPLOAD | DOWNLOAD | COPY | ZERO, segments)
    (LAUNCH, function, (grid x, y, z, block x, y, z, shared bytes), packed arguments)
    (STREAM_FENCE | EVENT_FENCE, handle)
    (MAP | RELEASE | PIN | UNPIN, start, nbytes, addresses of pages to move or release)

A segment is `(device, other, nbytes)`, then optionally `slack`, then `direct, row, pitch, swap
period, swap fields`, then `behind_scratch`; operation.h says what each means. A side is an address,
or `(address, run, ((count, stride), ...), address of an int64 index or 0)`, innermost axis first.
`(device, a table from pack(), nbytes)` stands for a segment for each of its arrays.

A completion is an id, or for a failure `(id, outcome, code, call, cause id, was running)`. While
tracing, a list `[id, started, issued, crossed, ended]` of nanoseconds comes before it.
"""

from typing import Any, Final

from ._native import Engine as Engine
from ._native import Exporter as Exporter
from ._native import Lease as Lease
from ._native import WakeupFd as WakeupFd
from ._native import address as address
from ._native import advise as advise
from ._native import demangle as demangle
from ._native import flat_address as flat_address
from ._native import pack as pack
from ._native import read_capsule as read_capsule

Step = tuple[Any, ...]
Segment = tuple[Any, ...]

UPLOAD, DOWNLOAD, COPY, ZERO, LAUNCH, STREAM_FENCE, EVENT_FENCE = range(7)
MAP, RELEASE, PIN, UNPIN = range(7, 11)
FAILED, WITHDRAWN, ABORTED, LOST = range(1, 5)
APART = -1  # The slack of a segment that must not share a copy with its neighbours.
HIGH, NORMAL, LOW = range(3)

# In the order of EntryPoints in driver.h. All have the signatures of CUDA 13.0.
ENTRY_POINTS: Final = (
    "cuCtxSetCurrent",
    "cuThreadExchangeStreamCaptureMode",
    "cuMemcpyHtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuMemcpyDtoDAsync",
    "cuMemcpy2DAsync",
    "cuMemsetD8Async",
    "cuLaunchKernel",
    "cuEventCreate",
    "cuEventDestroy",
    "cuEventRecord",
    "cuEventQuery",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuStreamIsCapturing",
    "cuPointerGetAttributes",
    "cuMemCreate",
    "cuMemRelease",
    "cuMemMap",
    "cuMemUnmap",
    "cuMemSetAccess",
    "cuMemHostRegister",
    "cuMemHostUnregister",
    "cuMemcpyBatchAsync",
)
