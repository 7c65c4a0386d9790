"""`gpu.run`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from .._arrays.array import DeviceArray
from .._arrays.exports import Permit
from .._copies.nested import Convert
from .._interop import pytorch
from .._interop.foreign import Foreign, check_not_op
from .._ordering.block import Block
from .._resources.resources import Resources
from .._scheduler.op import Op
from .._scheduler.scheduler import Scheduler
from .._structures.kinds import kind_of
from .._structures.tree import Tree, name_the_leaf
from .._util.checks import brief
from .jobs import Caller, Jobs
from .uses import Uses, check_functions

_RUN = "gpu.run()"
Later = Callable[[], Any]  # Gives an argument, on the run thread.


class Runner:
    def __init__(
        self, scheduler: Scheduler, resources: Resources, foreign: Foreign, jobs: Jobs
    ) -> None:
        self._scheduler = scheduler
        self._resources = resources
        self._foreign = foreign
        self._jobs = jobs

    def run(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        reads: object,
        writes: object,
        convert: Convert | None,
    ) -> Op[Any]:
        scheduler, resources = self._scheduler, self._resources
        lane = scheduler.enter()
        check_functions(_RUN, fn, convert)
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"{_RUN}: kwargs must be a dict, not {brief(kwargs)}.")
        uses = Uses(scheduler, self._foreign, _RUN)
        uses.declare(reads, writes)
        positional = [_prepare(uses, each, f"args[{at}]", convert) for at, each in enumerate(args)]
        named = {
            key: _prepare(uses, each, f"kwargs[{key!r}]", convert)
            for key, each in (kwargs or {}).items()
        }
        caller, needs = Caller(resources), uses.follow_streams(resources)
        return self._jobs.submit(
            lane,
            f"gpu.run({name_of(fn)})",
            partial(_call, fn, positional, named, caller, resources.ordinal),
            caller,
            uses.accesses,
            Permit(uses.accesses),
            needs=needs,
            followed_stream=uses.mark.stream,
        )


def name_of(fn: object) -> str:
    name = getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__


class _Kept:
    """Keeps an argument's memory for `fn`, even if the array is freed before `fn` is called."""

    def __init__(self, array: DeviceArray) -> None:
        self.item: Block | None = array._live_block(_RUN)
        self._hold = array._owner.exports.hold(self.item)

    def end(self) -> None:
        self.item = None


def _prepare(uses: Uses, value: object, what: str, convert: Convert | None) -> Later:
    """An argument is passed as it is, unless one of our arrays in it must be replaced."""
    check_not_op(value, f"{_RUN}: {what}")
    tree = uses.add_argument(value, what)
    if tree is None:
        return lambda: value
    given = tree.leaves
    tree.plan_rebuilding(lambda *_: None)
    kept = [
        DeviceArray(x._owner, _Kept(x), x._layout, x._ptr, x._region)
        if type(x) is DeviceArray
        else x
        for x in given
    ]

    def make() -> Any:
        was_freed = any(type(x) is DeviceArray and x._lease.item is None for x in given)
        if convert is None and not was_freed:
            return value
        return converted(tree, kept, convert, f"{_RUN}: convert of {what}")

    return make


def converted(tree: Tree, leaves: list[Any], convert: Convert | None, what: str) -> Any:
    done: list[Any] = []
    try:
        for leaf in leaves:
            done.append(convert(leaf) if convert and type(leaf) is DeviceArray else leaf)
    except Exception as error:
        name_the_leaf(error, what, tree.place_of(len(done)), may_skip=False)
        raise
    return tree.rebuild(done)


def _call(
    fn: Callable[..., Any],
    args: list[Later],
    kwargs: dict[str, Later],
    caller: Caller,
    ordinal: int,
) -> Any:
    try:
        result = fn(*[each() for each in args], **{key: each() for key, each in kwargs.items()})
    except (TypeError, AttributeError) as error:
        if DeviceArray.__name__ in str(error):
            error.add_note(
                f"To give fn tensors, pass convert=asyncuda.to_torch to {_RUN}. Upload its "
                "arguments again too: a failed call spoils those that are not in reads=."
            )
        raise
    if kind_of(type(result)) or pytorch.is_cuda_tensor(result):
        with suppress(ValueError):  # It contains itself.
            if tensors := Tree(result, Tree, pytorch.is_cuda_tensor, "").leaves:
                pytorch.hand_over(tensors, ordinal, caller.torch)
    return result
