from collections.abc import Awaitable, Callable

from ..context import Context
from ..results import Row
from . import (
    allocation,
    bandwidth,
    blocking,
    footprint,
    made,
    many,
    models,
    paced,
    padding,
    responsiveness,
    scheduling,
    small,
    tensors,
    turns,
    weights,
)

ROWS: dict[str, Callable[[Context], Awaitable[Row]]] = {
    "model": models.model,
    "graph": models.graph,
    "tensor": tensors.tensor,
    "batch": tensors.batch,
    "state": tensors.state,
    "paced": paced.paced,
    "pinned": bandwidth.pinned,
    "upload": bandwidth.upload,
    "download": bandwidth.download,
    "made": made.made,
    "sweep": bandwidth.sweep,
    "latency": small.latency,
    "tasks": small.tasks,
    "queue": small.queue,
    "stall": responsiveness.stall,
    "busy": responsiveness.busy,
    "turns": turns.turns,
    "idle": footprint.idle,
    "depad": padding.depad,
    "alloc": allocation.alloc,
    "overlap": scheduling.overlap,
    "urgent": scheduling.urgent,
    "scatter": many.scatter,
    "weights": weights.weights,
    "memory": footprint.memory,
    "loader": tensors.loader,  # Last, since a DataLoader leaves PyTorch's other threads one core.
    "blocking": blocking.blocking,  # It has a DataLoader too.
}
