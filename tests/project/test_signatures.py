"""What was released may grow, but every call that worked must still work and mean the same."""

import importlib.util
import json
from pathlib import Path

import pytest
from support import signatures

RELEASED = json.loads(Path(__file__).with_name("released_signatures.json").read_text())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_KEYWORD = ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    if new is None or new["kind"] != old["kind"]:
        yield f"it is no longer there as a {old['kind']}"
        return
    if lost := set(old.get("bases", ())) - set(new.get("bases", ())):
        yield f"it no longer derives from {sorted(lost)}"
    fields = old.get("fields", [])
    if new.get("fields", [])[: len(fields)] != fields:
        yield f"its fields no longer begin with {fields}"
    unmatched = dict(enumerate(new.get("parameters", ())))
    for position, parameter in enumerate(old.get("parameters", ())):
        places = [at for at, each in unmatched.items() if serves(parameter, each, at == position)]
        if places:
            del unmatched[places[0]]
        else:
            yield f"{parameter} was changed, moved or removed"
    for name, kind, default in unmatched.values():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is required"


def serves(old, new, in_place):
    (name, kind, default), (new_name, new_kind, new_default) = old, new
    if kind.startswith("VAR_"):
        return new_kind == kind and (in_place or kind == "VAR_KEYWORD")
    return (
        default in (None, new_default)
        and (kind not in BY_POSITION or (new_kind in BY_POSITION and in_place))
        and (kind not in BY_KEYWORD or (new_kind in BY_KEYWORD and new_name == name))
    )


def test_the_released_interface_only_grows():
    now, has_dask = signatures.describe(), importlib.util.find_spec("distributed")
    assert [
        f"{name}: {problem}"
        for name, old in RELEASED.items()
        if has_dask or not name.startswith("dask.")
        for problem in breaks(old, now.get(name))
    ] == []


@pytest.mark.parametrize(
    ("changed", "allowed"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, True),
        (lambda a=0, b=1, c=2, **more: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_growth_is_told_from_breakage(changed, allowed):
    old = signatures.describe_function(lambda a, b=1, *, c=2: 0)
    assert (not list(breaks(old, signatures.describe_function(changed)))) == allowed
