"""The code that a call ran: the names that it mentions, and whether it drew random numbers."""

import dis
import re
import sys
from collections.abc import Container
from itertools import pairwise
from random import Random
from types import CodeType, FrameType
from typing import Any

# Their globals and class attributes are no part of a user's model.
LIBRARIES = {
    *sys.stdlib_module_names,
    "asyncuda",
    "cupy",
    "numpy",
    "torch",
    "transformers",
    "triton",
}
MODULE_PARTS = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_VIEWS = ("items", "keys", "values")
_LOOPS = ("GET_ITER", "DICT_MERGE", "DICT_UPDATE")
_PICKING = {"max", "min", "reversed", "sorted", *_VIEWS}
_TORCH_DRAW = re.compile(r"rand(n|int|perm|om)?(_|_like)?|(bernoulli|multinomial|normal|uniform)_?")


class Executed:
    """Give `note` to `sys.setprofile`."""

    def __init__(self, tensors: Container[int]) -> None:
        self.tensors = tensors  # The ids of those that it used.
        self.codes: set[CodeType] = set()
        self.names: set[str] = {"training", *MODULE_PARTS}
        self.own_names: set[str] = set()  # Those of code that is no library's.
        self.draws = ""  # A source of random numbers that it used, which a graph would freeze.
        self.uses_cupys_draws = False
        self._gone_through: set[str] = set()  # The names of what its own code loops over.

    def may_read(self, holder: dict[Any, Any], path: str, key: object, *, was_empty: bool) -> bool:
        """Whether it would have read that key, had it been there."""
        if re.split(r"\W+", path.rstrip("']"))[-1] in self._gone_through:
            return True
        if isinstance(key, str):
            return key in self.own_names or key == "forward"
        if callable(value := holder.get(key)):  # Such as a model's next version.
            return not self.own_names.isdisjoint(_PICKING)
        # Any other is taken for a cache, which gains entries for other calls.
        return isinstance(value, int | float) or (was_empty and type(holder) is dict)

    def note(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            if isinstance(called.__self__, Random) or _TORCH_DRAW.fullmatch(called.__name__):
                self._note_draw(frame, called)
        elif event == "call" and frame.f_code not in self.codes:
            self._note_code(frame.f_code, _module_of(frame))

    def _note_code(self, code: CodeType, module: str) -> None:
        self.codes.add(code)
        if module.startswith("asyncuda."):
            return
        names = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
        self.names |= names
        if is_library(module):
            self.uses_cupys_draws |= module.startswith("cupy.random")
            return
        self.own_names |= names
        for load, use in pairwise(dis.get_instructions(code)):
            if use.opname in _LOOPS or (use.opcode in dis.hasname and use.argval in _VIEWS):
                self._gone_through.add(str(load.argval))

    def _note_draw(self, frame: FrameType, called: Any) -> None:
        """Libraries also draw for nothing, as for LayerDrop in a model that is not training."""
        while _module_of(frame) == "random" and frame.f_back:
            frame = frame.f_back
        if not is_library(_module_of(frame)):
            self.draws = "random" if isinstance(called.__self__, Random) else called.__name__


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_library(module: object, libraries: set[str] = LIBRARIES) -> bool:
    return str(module).partition(".")[0] in libraries
