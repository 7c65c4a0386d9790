"""The code that a call ran: the names that it mentions, and what it asked of the outside."""

import dis
import os
import re
import sys
import time
from collections.abc import Container
from contextvars import ContextVar
from datetime import date, datetime
from itertools import pairwise
from random import Random
from string import digits
from traceback import walk_stack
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
_INDEXING = ("BINARY_SUBSCR", "BINARY_OP")
_PICKING = {"max", "min", "reversed", "sorted", *_VIEWS}
_READS_ENVIRONMENT = os.environ.__getitem__.__code__
_TIMERS = {time.time, time.time_ns}
_CALENDARS = {time.localtime, time.gmtime, time.strftime, date.today}
_CALENDARS |= {datetime.now, datetime.today, datetime.utcnow}
_FILE_CALLS = {open, os.open, os.stat, os.access, os.listdir, os.scandir}
_FILE_HELPERS = ["codecs", "configparser", "genericpath", "glob", "gzip", "pathlib"]
_FILE_HELPERS += ["numpy", "pandas", "torch.serialization"]
_TORCH_DRAW = re.compile(r"rand(n|int|perm|om)?(_|_like)?|(bernoulli|multinomial|normal|uniform)_?")


class Executed:
    """Give `note` to `sys.setprofile`."""

    def __init__(self, tensors: Container[int]) -> None:
        self.tensors = tensors  # The ids of those that it used.
        self.codes: set[CodeType] = set()
        self.names: set[str] = {"training", *MODULE_PARTS}
        self.own_names: set[str] = set()  # Those of code that is no library's.
        self.draws = ""  # A source of random numbers that it used, which a graph would freeze.
        # The lines at which the user's code read the time or the date, or used a file.
        self.timers, self.calendars, self.files = list[str](), list[str](), list[str]()
        self.environment: set[str] = set()  # The variables that its own code looked up.
        self.variables: set[ContextVar[Any]] = set()  # Those that were read.
        self.appended_to: set[int] = set()  # The ids of those containers.
        self.uses_cupys_draws = self.may_use_numpys_draws = False
        self._attributes: set[str] = set()  # All the names that are no mere strings.
        self._loaded: set[object] = set()  # Its own code's variables, attributes and keys.
        self._indexed: set[object] = set()  # Those that may take a key that it works out.
        self._gone_through: set[str] = set()  # The names of what its own code loops over.
        self._spread: set[str] = set()  # Those of what it may give to `vars` or `asdict`.
        self._filled: set[str] = set()  # Those in code that stores items, as a cache's does.
        self._evaluating: set[CodeType] = set()  # It may draw for nothing, as LayerDrop does.

    def begin_again(self) -> None:
        """Only what every call does counts. A table may be filled at random, once."""
        self.draws, self.appended_to, self.environment = "", set(), set()
        self.timers, self.calendars, self.files = [], [], []

    def may_read(self, holder: dict[Any, Any], path: str, key: object, *, was_empty: bool) -> bool:
        """Whether it would have read that key, had it been there."""
        name = _last_name(path)
        if name in self._gone_through:
            return True
        if isinstance(key, str):
            return key in self.own_names or key == "forward"
        if callable(holder.get(key)):  # Such as a model's next version.
            return not self.own_names.isdisjoint(_PICKING)
        may_be_cache = type(holder) is not dict or not name or name in self._filled
        return was_empty and not may_be_cache

    def spells_out(self, path: str) -> bool:
        """A stricter test, for data that often lies unread beside a model, as a rollout does."""
        holder = _last_name(re.sub(r"(\[[^][]*])+$", "", path))
        is_picked = path.endswith("]") and (holder in self._indexed or holder in self._gone_through)
        return is_picked or _last_name(path) in self._loaded

    def may_use(self, path: str) -> bool:
        """False for an attribute that is within reach only since some string spells its name."""
        _, dot, name = path.rpartition(".")
        if not (dot and name.isidentifier()) or name == "grad" or "getattr" in self.own_names:
            return True
        return name in self._attributes or name not in self.own_names

    def may_build(self, name: str, path: str) -> bool:
        """Whether it may read that attribute of the object there, without spelling it out."""
        is_numbered = "getattr" in self.own_names and name.rstrip(digits) in self.own_names
        return is_numbered or _last_name(path) in self._spread

    def note(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            if called.__name__ in ("add", "append", "appendleft", "extend"):
                self.appended_to.add(id(called.__self__))
            elif type(called.__self__) is ContextVar:
                self.variables.add(called.__self__)
            elif isinstance(called.__self__, Random) or _TORCH_DRAW.fullmatch(called.__name__):
                self._note_draw(frame, called)
            elif called in _TIMERS:
                self.timers += _users_line(frame)
            elif called in _CALENDARS:
                self.calendars += _users_line(frame)
            elif called in _FILE_CALLS:
                self.files += _users_line(_caller_of(frame, *_FILE_HELPERS))
        elif event == "call" and frame.f_code is _READS_ENVIRONMENT:
            if not is_library(_module_of(_caller_of(frame, "os", "collections.abc"))):
                self.environment.add(os.fsdecode(frame.f_locals["key"]))
        elif event == "call" and frame.f_code not in self.codes:
            self.codes.add(code := frame.f_code)
            module = _module_of(frame)
            names = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
            self.uses_cupys_draws |= module.startswith("cupy.random")
            if not module.startswith("asyncuda."):
                self.names |= names
                self._attributes.update(code.co_names, code.co_freevars)
            if not is_library(module):
                self._note_own_code(frame, names)

    def _note_own_code(self, frame: FrameType, names: set[str]) -> None:
        self.own_names |= names
        first = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))
        if "training" in names and getattr(first, "__dict__", {}).get("training") is False:
            self._evaluating.add(frame.f_code)
        for load, use in pairwise(dis.get_instructions(frame.f_code)):
            name = load.argval if load.opname.startswith("LOAD") else None
            attribute = use.argval if use.opcode in dis.hasname else None
            self._note_load(load, use)
            if use.opname == "STORE_SUBSCR" or attribute == "setdefault":
                self._filled |= names | {*frame.f_code.co_freevars}
            elif type(name) is not str:
                continue
            elif use.opname in _LOOPS or attribute in _VIEWS:
                self._gone_through.add(name)
            elif use.opname.endswith("CALL") and names & {"vars", "asdict"}:
                self._spread.add(name)
            elif name in ("np", "numpy") and attribute == "random":
                self.may_use_numpys_draws |= frame.f_code not in self._evaluating

    def _note_load(self, load: dis.Instruction, then: dis.Instruction) -> None:
        is_key = load.opname == "LOAD_CONST" and (then.opname in _INDEXING or "CALL" in then.opname)
        if is_key or load.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
            self._loaded.add(load.argval)
        if then.opname == "LOAD_ATTR" and "CALL" not in load.opname:
            self._loaded.add(then.argval)
        is_named = then.opcode in dis.hasname and then.opname != "LOAD_GLOBAL"
        is_text = then.opname == "LOAD_CONST" and type(then.argval) is str
        if (
            load.opname.startswith("LOAD")
            and then.opname.startswith("LOAD")
            and not (is_named or is_text)
        ):
            self._indexed.add(load.argval)

    def _note_draw(self, frame: FrameType, called: Any) -> None:
        frame = _caller_of(frame, "random")
        if not (is_library(_module_of(frame)) or frame.f_code in self._evaluating):
            self.draws = "random" if isinstance(called.__self__, Random) else called.__name__


def _last_name(path: str) -> str:
    """Empty if the path ends in an index."""
    found = re.search(r"([^\W\d]\w*)('])?$", path)
    return found[1] if found else ""


def _caller_of(frame: FrameType, *modules: str) -> FrameType:
    """The innermost frame outside those, and their submodules."""
    prefixes = tuple(f"{each}." for each in modules)
    while f"{_module_of(frame)}.".startswith(prefixes) and frame.f_back:
        frame = frame.f_back
    return frame


def _users_line(frame: FrameType) -> list[str]:
    """Empty if it is an installed package's, or only writes a record of the log."""
    file = frame.f_code.co_filename
    is_logging = any(_module_of(each) == "logging" for each, _ in walk_stack(frame))
    is_others = is_logging or is_library(_module_of(frame)) or "-packages/" in file
    return [] if is_others else [f"{file}:{frame.f_lineno}"]


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_library(module: object, libraries: set[str] = LIBRARIES) -> bool:
    return str(module).partition(".")[0] in libraries
