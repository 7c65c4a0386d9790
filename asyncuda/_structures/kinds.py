"""Which classes are structures, and how the items of each are read."""

import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._util import brief, per_class

_T = TypeVar("_T")
# Values of these types are never arrays, and hold none.
SCALARS = frozenset(
    {bool, int, float, complex, str, bytes, type(None), *np.sctypeDict.values()} - {np.object_}
)


class Kind(enum.Enum):
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    DATACLASS = enum.auto()
    CUSTOM = enum.auto()


class Custom(NamedTuple):
    unpack: Callable[[Any], Mapping[Any, Any]]
    pack: Callable[[Any, dict[Any, Any]], Any]
    holds_only_tensors: bool = False


_registered: dict[type, Custom] = {}


def register_structure(
    cls: type[_T],
    unpack: Callable[[_T], Mapping[Any, Any]],
    pack: Callable[[_T, dict[Any, Any]], _T],
) -> None:
    """Make copies look for arrays inside instances of `cls` and of its subclasses.

    `unpack(obj)` gives a dict of its parts. `pack(obj, parts)` gives a new instance from the
    original and the moved parts, and must leave the original as it is.
    """
    if not isinstance(cls, type) or cls in (object, dict, list, tuple, np.ndarray, *SCALARS):
        raise TypeError(f"register_structure(): cls must be a class of yours, not {brief(cls)}.")
    for name, function in (("unpack", unpack), ("pack", pack)):
        if not callable(function):
            raise TypeError(
                f"register_structure(): {name} must be a function, not {brief(function)}."
            )
    _registered[cls] = Custom(unpack, pack)
    kind_of.cache_clear()  # type: ignore[attr-defined]


def custom_for(cls: type) -> Custom | None:
    found = next((_registered[base] for base in cls.__mro__ if base in _registered), None)
    if found is None and cls is getattr(sys.modules.get("tensordict"), "TensorDict", None):
        return _TENSORDICT
    return found


@per_class
def kind_of(cls: type) -> Kind | None:
    """Only the class is asked, since an instance's `__getattr__` may do anything."""
    if custom_for(cls):
        return Kind.CUSTOM
    if issubclass(cls, list | tuple):
        return Kind.SEQUENCE
    if issubclass(cls, MutableMapping):
        return Kind.MAPPING
    return Kind.DATACLASS if dataclasses.is_dataclass(cls) else None


def items_of(container: Any, kind: Kind) -> tuple[Sequence[Any], list[Any]]:
    """Its keys and its values. Each value is read once, since reading may load it from a file."""
    if kind is Kind.SEQUENCE:
        return range(len(container)), list(container)
    if kind is Kind.DATACLASS:
        fields = dataclasses.fields(type(container))
        names = [field.name for field in fields if hasattr(container, field.name)]
        return names, [getattr(container, name) for name in names]
    if kind is Kind.CUSTOM:
        container = _unpack(container)
    items = container if isinstance(container, dict) else dict(container.items())
    return list(items), list(items.values())


def assignment(container: Any, key: Any, value: object) -> Callable[[], None]:
    """What will put the value there, or an error if the container cannot be changed."""
    cls, kind = type(container), kind_of(type(container))
    if kind is Kind.MAPPING or isinstance(container, list) or custom_for(cls) is _TENSORDICT:
        return partial(container.__setitem__, key, value)
    if kind is Kind.DATACLASS and not container.__dataclass_params__.frozen:
        return partial(setattr, container, key, value)
    raise TypeError(
        f"the source has {brief(value)}, which cannot be put into a {cls.__name__}; give out "
        "that value, or use a dict or a list there."
    )


def _unpack(container: object) -> Mapping[Any, Any]:
    custom = custom_for(type(container))
    assert custom is not None
    parts = custom.unpack(container)
    if not isinstance(parts, Mapping):
        raise TypeError(
            f"The unpack function of {type(container).__name__} must return a dict of its parts, "
            f"not {brief(parts)}."
        )
    return parts


def _unpack_tensordict(source: Any) -> dict[str, Any]:
    return {key: source[key] for key in source.keys()}  # noqa: SIM118 (It iterates over rows.)


def _pack_tensordict(source: Any, parts: dict[str, Any]) -> Any:
    """Its device is not carried over, since PyTorch would move the parts back there."""
    devices = {part.device for part in parts.values() if hasattr(part, "device")}
    device = devices.pop() if len(devices) == 1 and source.device is not None else None
    names = source.names if any(source.names) else None
    return type(source)(parts, batch_size=source.batch_size, device=device, names=names)


_TENSORDICT = Custom(_unpack_tensordict, _pack_tensordict, holds_only_tensors=True)
