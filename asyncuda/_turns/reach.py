"""Everything that a function can reach: through its closure, its globals and their attributes."""

import ctypes
import enum
import gc
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from inspect import getattr_static
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._arrays.array import DeviceArray
from .._interop import cupy
from .._interop.private_calls import global_hooks
from .._interop.tables import is_pandas
from .._structures.contents import MISSING
from .._structures.kinds import SCALARS
from .._structures.state import slots_of
from .executed import LIBRARIES, MODULE_PARTS, Executed, is_library

_HOLD_SETTINGS = {"argparse", "collections", "configparser", "types"}
_CLOSED = {*sys.stdlib_module_names, "asyncuda", "numpy"} - _HOLD_SETTINGS
_CACHED = type(cache(bool))
_MOST_PLACES, _MOST_ITEMS, _MOST_PLAIN_ITEMS = 300_000, 20_000, 256


class Place(NamedTuple):
    """An item of a dict or a list, or else an attribute, and what was found there."""

    holder: Any
    key: Any
    value: Any
    path: str

    def read(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        if isinstance(self.holder, list | deque):
            return self.holder[self.key] if self.key < len(self.holder) else MISSING
        with suppress(ValueError):  # An empty cell raises this.
            return getattr(self.holder, self.key, MISSING)
        return MISSING

    def write(self, value: Any) -> None:
        if isinstance(self.holder, list | deque) and value is MISSING:
            while len(self.holder) > self.key:
                self.holder.pop()
        elif isinstance(self.holder, dict) and value is MISSING:
            self.holder.pop(self.key, None)
        elif isinstance(self.holder, dict | list | deque):
            self.holder[self.key] = value
        elif value is not MISSING:
            setattr(self.holder, self.key, value)


class Reach:
    """A snapshot. With `executed`, it leaves out all that the function's code never names."""

    def __init__(self, roots: Iterable[tuple[Any, str]], executed: Executed | None = None) -> None:
        """Each root comes with its name."""
        self.places: dict[tuple[int, Any], Place] = {}
        self.sized: list[Place] = []  # Lists, sets, and the dicts that a module goes through.
        self.keyed: list[Place] = []  # The other dicts, for which only some new keys matter.
        self.whole: list[Place] = []  # Those that are compared with a copy, as a set or a table is.
        self.variables: dict[ContextVar[Any], Place] = {}
        self.arrays: dict[int, tuple[Any, str]] = {}  # By id, each with its path.
        self.generators: list[object] = []  # NumPy's, whose draws no profile shows.
        self.scripted: list[Any] = []  # TorchScript modules' parts, whose uses no mode sees.
        self.norm_statistics: set[int] = set()  # By id. A mode sees every use of these.
        self.holders: dict[int, Any] = {}
        self._executed = executed
        self._torch: Any = sys.modules.get("torch")
        self._package = ""  # The first that is met, which is the user's even if it is installed.
        self._seen: dict[int, Any] = {}
        self._left = deque(roots)
        if executed and self._torch:
            for name, hooks in global_hooks().items():
                if name in executed.names:
                    self.whole.append(Place(hooks, ..., None, f"PyTorch's {name}"))
        self._walk()
        self.norm_statistics.difference_update(map(id, self.scripted))

    def add_gradient(self, tensor: Any) -> Any:
        """Only if a call uses it, since reading `.grad` crashes while another thread drops it.

        Returns it, unless the tensor is out of reach or was added before.
        """
        if id(tensor) not in self.arrays or (id(tensor), "grad") in self.places:
            return None
        self._add(tensor, "grad", gradient := tensor.grad, f"{self.arrays[id(tensor)][1]}.grad")
        self._walk()
        return gradient

    def _walk(self) -> None:
        while self._left and len(self.places) < _MOST_PLACES:
            value, path = self._left.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, path)

    def _add(self, holder: Any, key: Any, value: Any, path: str) -> None:
        self.holders[id(holder)] = holder
        self.places[id(holder), key] = Place(holder, key, value, path)
        if not is_plain(value):
            self._left.append((value, path))

    def _add_whole(self, holder: Any, path: str) -> None:
        most = _MOST_PLAIN_ITEMS if isinstance(holder, set) else _MOST_ITEMS
        if 0 < len(holder) <= most and all(map(is_plain, list(holder))):
            self.whole.append(Place(holder, ..., None, path))

    def _visit(self, value: Any, path: str) -> None:
        cls = type(value)
        if self._torch and issubclass(cls, self._torch.Tensor):
            self._visit_tensor(value, path)
        elif issubclass(cls, DeviceArray | np.ndarray) or cupy.is_array(value):
            self.arrays[id(value)] = value, path
        elif str(cls.__module__).startswith("numpy.random"):
            self.generators.append(value)
        elif cls is FunctionType:
            self._visit_function(value)
        elif cls is MethodType:
            self._left += (
                (value.__self__, path.rpartition(".")[0] or "self"),
                (value.__func__, path),
            )
        elif issubclass(cls, partial):
            self._left += (value.func, path), (value.args, "args"), (value.keywords, "keywords")
        elif cls is _CACHED:  # Such as a `get_model()`, whose results nothing public shows.
            self._left += ((each, f"{path}()") for each in gc.get_referents(value))
        elif cls is MappingProxyType:
            self._left += ((each, path) for each in gc.get_referents(value))
        elif cls is ContextVar:
            self.variables[value] = Place(value, ..., found := value_in_context(value), path)
            self._left.append((found, f"{path}.get()"))
        elif cls.__module__ == "multiprocessing.sharedctypes" and hasattr(cls, "get_obj"):
            self._left.append((value.get_obj(), path))  # Its `value` would wait for its lock.
        elif is_pandas(cls) or issubclass(cls, ctypes._SimpleCData | ctypes.Array):
            size = value.size if is_pandas(cls) else ctypes.sizeof(value)
            if size <= _MOST_ITEMS and self._executed and self._executed.spells_out(path):
                self.whole.append(Place(value, ..., None, path))
        elif issubclass(cls, set):
            self.sized.append(Place(value, ..., len(value), path))
            self._left += ((each, f"{path}[...]") for each in list(value)[:_MOST_PLAIN_ITEMS])
            self._add_whole(value, path)
        elif issubclass(cls, ModuleType | type):
            if self._is_own(value.__name__ if cls is ModuleType else value.__module__):
                self._visit_attributes(value, path)
        else:
            self._visit_items(value, path)
            if cls is threading.Event or not is_library(cls.__module__, _CLOSED):
                self._visit_attributes(value, path)

    def _visit_tensor(self, tensor: Any, path: str) -> None:
        self.arrays[id(tensor)] = tensor, path
        if tensor.is_leaf and self._is_named("run_backward", "grad"):
            self._add(tensor, "requires_grad", tensor.requires_grad, f"{path}.requires_grad")
        if vars(tensor) or type(tensor) not in (self._torch.Tensor, self._torch.nn.Parameter):
            self._visit_attributes(tensor, path)

    def _visit_items(self, value: Any, path: str, is_module_part: bool = False) -> None:
        cls = type(value)
        if not issubclass(cls, dict | list | tuple | deque) or len(value) > _MOST_ITEMS:
            return
        is_dict, is_short = issubclass(cls, dict), len(value) <= _MOST_PLAIN_ITEMS
        items = _pairs_in(value) if is_dict else list(enumerate(list(value)))
        if is_dict and not is_module_part:
            self.keyed.append(Place(value, ..., len(items), path))
            items = self._without_bystanders(items)
        for key, item in items:
            if is_module_part and type(key) is str:
                inner = f"{path}.{key}"
            elif is_short or not is_plain(item):
                inner = f"{path}[{key!r}]" if type(key) in SCALARS else f"{path}[...]"
            else:
                continue
            if issubclass(cls, tuple):
                self._left.append((item, inner))
            else:
                self._add(value, key, item, inner)
        if not issubclass(cls, tuple):
            self.holders[id(value)] = value
            if not is_dict:
                self.sized.append(Place(value, ..., len(value), path))
                if not is_short:
                    self._add_whole(value, path)

    def _without_bystanders(self, items: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """A dict from which a model is taken by name, such as `app.state`, holds much else too."""
        executed = self._executed
        if not executed or not any(key in executed.own_names and callable(at) for key, at in items):
            return items
        return [
            (key, item)
            for key, item in items
            if type(key) is not str
            or key in executed.own_names
            or self._may_be_used(item, executed)
        ]

    def _may_be_used(self, value: Any, executed: Executed) -> bool:
        """Under a key that the code does not spell out."""
        if self._torch and isinstance(value, self._torch.nn.Module):
            used = [id(each) in executed.tensors for each in value.parameters()]
            return any(used) or not used
        if type(value) is FunctionType:
            return value.__code__ in executed.codes
        return not (is_plain(value) or is_library(type(value).__module__, _CLOSED - {"numpy"}))

    def _visit_attributes(self, value: Any, path: str) -> None:
        cls = value if isinstance(value, type) else type(value)
        own_classes = [each for each in cls.__mro__ if self._is_own(each.__module__)]
        is_own = len(own_classes) == len(cls.__mro__) - 1
        is_module = self._torch and issubclass(cls, self._torch.nn.Module)
        attributes: Any = MappingProxyType({})
        with suppress(AttributeError):
            attributes = attributes if value is cls else object.__getattribute__(value, "__dict__")
        holder = attributes if type(attributes) is dict else value
        self.holders[id(holder)] = holder
        if holder is attributes and cls is not ModuleType:
            self.keyed.append(Place(holder, ..., len(holder), f"{path}.__dict__"))
        for name, item in _pairs_in(attributes if holder is attributes else dict(attributes)):
            if is_module and name == "_c":  # TorchScript keeps a module's flag there.
                self._add(value, "training", value.training, f"{path}.training")
            elif is_module and name in MODULE_PARTS:
                self._visit_module_part(item, name, path, cls)
            elif is_module and ("_hooks" in name or name.endswith("_set")):
                continue
            elif self._is_read(name, item, path, by_own_code=is_own):
                self._add(holder, name, item, f"{path}.{name}")
        for slot in () if value is cls else slots_of(cls):
            name = slot.__name__
            if self._is_named(name, by_own_code=is_own) and getattr_static(cls, name) is slot:
                with suppress(AttributeError):  # It was never set.
                    self._add(value, name, slot.__get__(value), f"{path}.{name}")
        for owner, name, item in _class_members(own_classes):
            if type(item) is FunctionType:
                self._left.append((item, name))
                has_run = not self._executed or item.__code__ in self._executed.codes
                if has_run and vars(owner)[name] is item:
                    self._add(owner, name, item, f"{owner.__name__}.{name}")
            elif hasattr(type(item), "__get__"):  # Reading it would run it, as a cached property.
                continue
            elif self._is_named(name, by_own_code=is_own) and getattr_static(value, name) is item:
                self._add(value, name, item, f"{path}.{name}")

    def _is_read(self, name: str, item: object, path: str, *, by_own_code: bool) -> bool:
        executed = self._executed
        if executed is None or self._is_named(name, by_own_code=by_own_code):
            return True
        return id(item) in executed.tensors or executed.may_build(name, path)

    def _visit_module_part(self, part: Any, name: str, path: str, cls: type) -> None:
        if not isinstance(part, dict):  # TorchScript keeps them in C++.
            self._left += ((item, f"{path}.{key}") for key, item in part.items())
            self.scripted += [item for _, item in part.items()]
            return
        if "running_mean" in part and is_library(cls.__module__):
            self.norm_statistics.update(map(id, part.values()))
        self._visit_items(part, path, is_module_part=True)
        # Watching every module for new tensors would add a quarter to each call's check.
        is_open = cls.__name__.startswith("Parameter") or (
            self._is_own(cls.__module__) and self._is_named("hasattr", "getattr", by_own_code=True)
        )
        if is_open or name not in ("_parameters", "_buffers"):
            self.sized.append(Place(part, ..., len(part), f"{path}.{name}"))

    def _visit_function(self, function: FunctionType) -> None:
        code, is_own = function.__code__, self._is_own(function.__globals__.get("__name__"))
        if self._executed and code not in self._executed.codes:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            found = Place(cell, "cell_contents", None, name).read()
            if is_own and found is not MISSING:
                self._add(cell, "cell_contents", found, name)
            elif callable(found):  # A decorator's cell holds what it wraps.
                self._left.append((found, name))
        if is_own:
            self._left += (function.__defaults__, "defaults"), (function.__kwdefaults__, "defaults")
            self.holders[id(function.__globals__)] = function.__globals__
            for name in set(_names_in(code)):
                if name in function.__globals__:
                    self._add(function.__globals__, name, function.__globals__[name], name)

    def _is_own(self, module: object) -> bool:
        """Whether it is the user's code. Through other packages' globals, all could be reached."""
        package = str(module).partition(".")[0]
        if package in LIBRARIES:
            return False
        self._package = self._package or package
        file = getattr(sys.modules.get(package), "__file__", None)
        return package == self._package or "-packages/" not in str(file)

    def _is_named(self, *names: str, by_own_code: bool = False) -> bool:
        executed = self._executed
        if executed is None:
            return True
        return not (executed.own_names if by_own_code else executed.names).isdisjoint(names)


def arrays_reached(*values: object) -> list[Any]:
    reach = Reach([(value, "") for value in values])
    return [array for array, _ in reach.arrays.values()]


def value_in_context(variable: ContextVar[Any]) -> Any:
    with suppress(LookupError):
        return variable.get()
    return MISSING


def is_plain(value: object) -> bool:
    """Whether it is a number, a flag or the like, which nothing can change in place."""
    cls = type(value)
    if isinstance(value, tuple) and cls.__name__ in ("tuple", "Size"):
        return all(map(is_plain, value))
    return cls in SCALARS or issubclass(cls, enum.Enum) or cls.__name__ in ("dtype", "device")


def _pairs_in(holder: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The keys come first, since making a pair can start a collection, and let other threads in."""
    pairs = ((key, dict.get(holder, key, MISSING)) for key in list(dict.keys(holder)))
    return [pair for pair in pairs if pair[1] is not MISSING]


def _class_members(classes: list[type]) -> Iterator[tuple[type, str, Any]]:
    for cls in classes:
        for name, member in vars(cls).copy().items():
            if isinstance(member, staticmethod | classmethod | property):
                yield cls, name, member.fget if isinstance(member, property) else member.__func__
            elif type(member) is FunctionType or not name.startswith("__"):
                yield cls, name, member


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _names_in(inner)
