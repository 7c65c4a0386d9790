from collections.abc import Awaitable, Callable

from ..context import Context
from ..results import Row
from . import (
    allocation,
    bandwidth,
    blocking,
    everyday,
    footprint,
    layouts,
    loading,
    made,
    many,
    models,
    paced,
    padding,
    processes,
    responsiveness,
    scheduling,
    serving,
    small,
    tensors,
    turns,
    weights,
)

Measure = Callable[[Context], Awaitable[Row]]
GROUPS: dict[str, list[Measure]] = {
    "Serving": [serving.serve],
    "Everyday calls": [
        everyday.tensor,
        everyday.tokens,
        everyday.replay,
        everyday.run,
        everyday.notice,
        everyday.checkpoint,
    ],
    "Tensors and models": [
        models.model,
        models.graph,
        tensors.batch,
        tensors.state,
        loading.loader,
        blocking.blocking,
    ],
    "CPU and small work": [
        paced.paced,
        bandwidth.pinned,
        bandwidth.upload,
        bandwidth.download,
        made.made,
        processes.processes,
        small.latency,
        small.tasks,
        scheduling.overlap,
        scheduling.urgent,
    ],
    "Layouts": [layouts.relayout, layouts.shuffled, many.scatter, many.stack, padding.depad],
    "The loop, memory and files": [
        bandwidth.sweep,
        responsiveness.stall,
        responsiveness.busy,
        turns.turns,
        small.queue,
        footprint.idle,
        allocation.alloc,
        footprint.memory,
        weights.weights,
    ],
}
ROWS = {row.__name__: row for rows in GROUPS.values() for row in rows}
ROWS["loader"] = ROWS.pop("loader")  # Last, since a DataLoader leaves PyTorch's threads one core.
