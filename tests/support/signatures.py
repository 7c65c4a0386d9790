"""Describes the public interface, a line for each name. Run it at a release, to pin that one:

python tests/support/signatures.py > tests/project/released_signatures.json
"""

import dataclasses
import importlib.util
import inspect
import json
import sys
from types import SimpleNamespace

import asyncuda
from asyncuda import pytest_plugin

# Special methods that no program calls for.
_BOOKKEEPING = {"__repr__", "__reduce__", "__setattr__", "__delattr__"}
# Users get instances of the other classes from the library, and never make them.
_CONSTRUCTED = ("Simulator", "DevicePlugin", "Error")


def describe():
    named = {name: getattr(asyncuda, name) for name in asyncuda.__all__} | _returned_classes()
    if importlib.util.find_spec("distributed"):
        dask = importlib.import_module("asyncuda.dask")
        named |= {f"dask.{name}": getattr(dask, name) for name in dask.__all__}
    described = {}
    for name, thing in named.items():
        described |= (
            _class(name, thing) if inspect.isclass(thing) else {name: describe_function(thing)}
        )
    return dict(sorted((described | _plugin()).items()))


def _returned_classes():
    """They are found by name, since the private modules that hold them may move."""
    return {
        name: thing
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("asyncuda._")
        for name in ("DeviceInfo", "Opening", "Statistics", "Trace")
        if inspect.isclass(thing := vars(module).get(name))
    }


def _class(name, kind):
    bases = [each.__name__ for each in kind.__mro__[1:] if each.__name__[0] != "_"]
    described = {name: {"kind": "class", "bases": bases}}
    for owner in reversed(kind.__mro__):
        if not owner.__module__.startswith("asyncuda"):
            continue
        for member, thing in vars(owner).items():
            is_special = member.endswith("__") and inspect.isfunction(thing)
            if member == "__init__":
                is_special = name.endswith(_CONSTRUCTED)
            if member not in _BOOKKEEPING and (is_special or member[0] != "_"):
                described[f"{name}.{member}"] = (
                    describe_function(thing) if inspect.isfunction(thing) else {"kind": "attribute"}
                )
    if dataclasses.is_dataclass(kind):
        fields = [each.name for each in dataclasses.fields(kind)]
        described[name]["fields"] = fields
    return described


def describe_function(function):
    parameters = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]
    kind = "async function" if inspect.iscoroutinefunction(function) else "function"
    return {"kind": kind, "parameters": parameters}


def _plugin():
    described = {
        f"fixture {name}": {"kind": "fixture"}
        for name, thing in vars(pytest_plugin).items()
        if name[0] != "_" and type(thing) is type(pytest_plugin.gpu)
    }

    def add_option(flag, action="store", **settings):
        described[f"flag {flag}"] = {"kind": action}

    group = SimpleNamespace(addoption=add_option)
    pytest_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda name: group))
    return described


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
