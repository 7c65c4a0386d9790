"""What is particular to CuPy. It is used only if the program has imported it."""

import sys
from typing import Any


def current_stream(ordinal: int) -> Any:
    """This thread's stream object, which destroys its stream when dropped; None without CuPy."""
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    return cuda and cuda.get_current_stream(ordinal)


def event_handle(thing: Any) -> int | None:
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    return int(thing.ptr) if cuda and isinstance(thing, cuda.Event) else None
