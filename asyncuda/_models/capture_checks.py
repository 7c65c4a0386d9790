"""Calls a function twice, to learn what a graph of it must hold, watch and refuse.

A graph repeats only GPU work on fixed addresses. So whatever else a call changes, or reads afresh,
has to be found here. The calls leave no trace: `undo` puts back what they changed.
"""

import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._cuda.backend import Backend
from .._errors import CudaError
from .._interop.private_calls import global_hooks
from .._structures.contents import MISSING
from .._structures.state import are_equal
from .._turns.executed import Executed
from .._turns.reach import Place, Reach, arrays_reached, is_plain
from .._util import MiB, brief
from .outputs import CAPTURE, Outputs
from .staleness import Watch, host_bytes
from .touches import Span, Touches, span_of

_CAPTURE_UNSUPPORTED = 900
_MOST_COMPARED = MiB


class Study:
    def __init__(
        self, roots: list[tuple[Any, str]], backend: Backend, stream: int, given: list[Any]
    ) -> None:
        """`roots` are the function and then the objects among its arguments, each with its name.

        `given` are the arrays that stand for the arguments, and then those in `writes`.
        """
        self.state: list[Span] = []  # The memory that each call writes.
        self.leftovers: list[Place] = []  # Where each call leaves a new tensor, which none reads.
        self._name, self._backend = roots[0][1], backend
        hooks = global_hooks().values() if "torch" in sys.modules else ()
        self._roots = roots = [*roots, *((each, "a hook") for at in hooks for each in at.values())]
        self._before = Reach(roots)
        self._touches = Touches(backend, stream, self._before.scripted)
        self._executed = Executed(self._touches.tensors)
        self._memories = _memories_of(self._before.arrays.values())
        self._given = self._spans(given)
        self._unwatched: set[int] = set()
        self._keeps_changes = False
        # No mode sees writes to CuPy's arrays, ours or TorchScript's buffers.
        for span in [*self._given, *self._spans(_saved_beforehand(self._before))]:
            self._touches.save(span)

    def observe(self, call: Callable[[], Any]) -> None:
        touches, is_simulated = self._touches, self._backend.is_simulated
        on_host = {
            key: host_bytes(each, is_simulated) for key, (each, _) in self._before.arrays.items()
        }
        self.outputs = Outputs(self.call(call), is_simulated=is_simulated)
        values, first = self._values(self.outputs), self._reach()
        written_first, floats = self._restore(first), touches.floats
        made = {id(span.owner): span for span in self._spans_of(first)}
        for span in self._spans_of(self._before):
            made.pop(id(span.owner), None)
        for span in made.values():
            touches.save(span)
        memories, drawn = _memories_of(first.arrays.values()), self._numpys_draws(first)
        self._executed.begin_again()
        second = self.outputs.again(self.call(call), self._name, is_simulated=is_simulated)
        if self._numpys_draws(first) != drawn:
            self._executed.draws = "numpy.random"
        values_again = self._values(second)
        self.outputs.arrays, self._after = [], self._reach()
        del second
        changed = self._restore(self._after)
        for _, _, path in _rebound(memories):
            raise self.refusal(
                f"it gives {path} other memory at every call, as `.data =` and an RNN's "
                "flatten_parameters() do. Do that once beforehand, or use `.data.copy_(new)`."
            )
        for place in _changes(first, self._after):
            self._judge(place, first)
        sizes = {id(place.holder): place.value for place in first.sized}
        for place in self._after.sized:  # What it adds to is only a log.
            key = id(place.holder)
            if key in self._executed.appended_to or sizes.get(key, place.value) != place.value:
                self._unwatched.add(key)
        self._check_state(changed, written_first, made, on_host)
        self._check_repeats(values, values_again)
        self._check_outside(call, floats)
        written = set(map(id, touches.written))  # CuPy's arrays have no hash.
        told = [span for span in self._persistent() if id(span.owner) in written]
        self.state = list({id(span.owner): span for span in (*changed, *told)}.values())
        self._keeps_changes = True

    def may_write(self, address: int, nbytes: int) -> bool:
        """Whether a call may write an argument, although the example's values may not show it."""
        exposed = ((each.data_ptr(), each.nbytes()) for each in self._touches.exposed)
        spans = [*exposed, *(span[:2] for span in self.state)]
        return any(address < start + size and start < address + nbytes for start, size in spans)

    def held(self) -> list[Span]:
        """All the memory that was there before a call, and that the call may use."""
        left = {id(span.owner) for span in self._spans([each.value for each in self.leftovers])}
        return [span for span in self._persistent() if id(span.owner) not in left]

    def watch(self) -> Watch:
        """Call it after `undo`."""
        after, skipped = self._after, {(id(each.holder), each.key) for each in self.leftovers}
        places = [
            place._replace(value=len(place.holder) if place.key is ... else place.read())
            for place in (*after.places.values(), *after.sized, *after.keyed)
            if id(place.holder) not in self._unwatched
            and (id(place.holder), place.key) not in skipped
        ]
        arrays = {key: (each, "a tensor") for key, each in self._touches.tensors.items()}
        arrays |= after.arrays
        for place in self.leftovers:
            arrays.pop(id(place.value), None)
        keys = {id(place.holder): set(place.holder) for place in after.keyed}
        for place in self.leftovers:
            keys.get(id(place.holder), set()).add(place.key)
        self._executed.tensors, is_simulated = (), self._backend.is_simulated
        whole = [place for place in after.whole if id(place.holder) not in self._unwatched]
        variables = [self._before.variables.get(*each) for each in after.variables.items()]
        return Watch(
            self._name,
            places,
            whole,
            variables,
            list(arrays.values()),
            keys,
            self._executed,
            is_simulated,
        )

    def forget(self) -> None:
        """The capture has failed."""
        self._keeps_changes = False

    def undo(self) -> bool:
        """Returns whether anything had changed.

        A table that the first call made stays, unless the capture has failed.
        """
        now, changed = self._reach(), False
        with suppress(CudaError):  # The device is lost, and that error is on its way.
            changed = bool(self._restore(now))
        own = filter(self._is_its_doing, reversed(_changes(self._before, now)))
        for place in self.leftovers if self._keeps_changes else own:
            was = self._before.places.get((id(place.holder), place.key))
            place.write(MISSING if was is None else was.value)
            changed = True
        for tensor, memory, _ in () if self._keeps_changes else _rebound(self._memories):
            if (span := span_of(memory, self._backend)) and self._touches.has_met(span.owner):
                tensor.data, changed = memory, True
        return changed

    def _is_its_doing(self, place: Place) -> bool:
        """Other tasks run meanwhile, and what they have stored must stay."""
        if place.key == "cell_contents" or place.key in self._executed.names:
            return True
        spans = self._spans(arrays_reached(place.value))
        return any(self._touches.has_met(span.owner) for span in spans)

    def restore(self) -> bool:
        """Put back the values that the last call changed, and return whether there were any."""
        return bool(self._restore(self._reach()))

    def is_training(self) -> bool:
        """Whether a module is, and any code that ran asks."""
        places = self._reach().places.values()
        is_asked = any("training" in code.co_names for code in self._executed.codes)
        return is_asked and any(at.key == "training" and at.value is True for at in places)

    def draws(self) -> bool:
        return bool(self._executed.draws)

    def has_backward(self) -> bool:
        return "run_backward" in self._executed.names

    def dtypes(self) -> set[str]:
        """The names of those that the calls have worked in."""
        return {str(each).removeprefix("torch.") for each in self._touches.dtypes}

    def call(self, call: Callable[[], Any]) -> Any:
        profile = sys.getprofile()
        with self._touches.watching(self._save_gradient):
            sys.setprofile(self._executed.note)
            try:
                return call()
            finally:
                sys.setprofile(profile)

    def _reach(self) -> Reach:
        reach = Reach(self._roots, self._executed)
        for tensor in list(self._touches.graded.values()):
            reach.add_gradient(tensor)
        return reach

    def _save_gradient(self, tensor: Any) -> None:
        if (gradient := self._before.add_gradient(tensor)) is not None:
            self._memories += _memories_of([(gradient, "")])
            for span in self._spans([gradient]):
                self._touches.save(span)

    def _spans(self, arrays: list[Any]) -> list[Span]:
        return list(filter(None, (span_of(each, self._backend) for each in arrays)))

    def _spans_of(self, reach: Reach) -> list[Span]:
        return self._spans([array for array, _ in reach.arrays.values()])

    def _touched(self) -> list[Span]:
        storages = self._touches.storages
        return [*self._given, *(Span(each.data_ptr(), each.nbytes(), each) for each in storages)]

    def _persistent(self) -> list[Span]:
        spans = [*self._touched(), *self._spans_of(self._after)]
        return list({id(span.owner): span for span in spans}.values())

    def _restore(self, reach: Reach) -> list[Span]:
        scripted, may_use = set(map(id, reach.scripted)), self._executed.may_use
        unseen = [x for x, path in reach.arrays.values() if id(x) in scripted or may_use(path)]
        spans = [*self._touched(), *self._spans(unseen), *self.state]
        return self._touches.restore(span.owner for span in spans)

    def _values(self, outputs: Outputs) -> list[NDArray[Any]]:
        values = []
        for layout, address, _ in outputs.arrays:
            count = min(layout.size, _MOST_COMPARED // layout.dtype.itemsize)
            if count and layout.dtype.names is None:
                data = self._touches.read(address, count * layout.dtype.itemsize)
                values.append(data.view(layout.dtype))
        return values

    def _check_repeats(self, first: list[NDArray[Any]], second: list[NDArray[Any]]) -> None:
        if self._touches.pins:
            raise self.refusal("it pins host memory, whose values a graph would not fill again.")
        if draws := "cupy.random" if self._executed.uses_cupys_draws else self._executed.draws:
            raise self.refusal(
                f"it draws random numbers from {draws}, and a graph would repeat one draw. Draw "
                "them outside, and pass them in as an array."
            )
        if any(map(differs, first, second)):
            raise self.refusal(
                "two calls from the same state gave different answers, so it draws random numbers, "
                "as dropout does before model.eval(), or changes an array that is not in writes=."
            )

    def _check_outside(self, call: Callable[[], Any], floats: set[float]) -> None:
        """For what moves too slowly to show in the answers. `floats` are the first call's."""
        executed, way_out = self._executed, "Do that outside, and pass in any value as an array."
        if executed.files:
            raise self.refusal(f"it uses a file at every call, at {executed.files[0]}. {way_out}")
        is_timed = len(executed.timers) > 1
        if lines := executed.calendars or (not is_timed and executed.timers):
            raise self.refusal(
                f"it reads the clock, at {lines[0]}, and a graph would keep one time. {way_out} "
                "To time something, use time.perf_counter()."
            )
        if not self._touches.floats <= floats:  # The first call may have gone another way.
            floats = self._touches.floats
            self.call(call)
            self.restore()
            if new := self._touches.floats - floats:
                raise self.refusal(
                    f"it works out another number at every call, such as {min(new)}, as from a "
                    f"clock or a counter. {way_out}"
                )

    def _numpys_draws(self, reach: Reach) -> bytes:
        """Other tasks may draw too, so the global state counts only if the code mentions it."""
        is_named = self._executed.may_use_numpys_draws
        return pickle.dumps([*reach.generators, is_named and np.random.get_state()])

    def _judge(self, place: Place, first: Reach) -> None:
        """For something that every call changes, which a graph would not."""
        was = first.places.get((id(place.holder), place.key))
        inside = arrays_reached(place.value)
        if was is not None and is_plain(place.value) and not isinstance(place.holder, deque):
            raise self.refusal(
                f"it changes {place.path} at every call, from {brief(was.value)} to "
                f"{brief(place.value)}. Keep that in a tensor on the GPU, and update it in place."
            )
        if not inside:  # It is only a log, or a helper that is made anew.
            return self._unwatched.add(id(place.holder))
        old = self._spans(arrays_reached(was and was.value))
        is_read = not {id(span.owner) for span in old}.isdisjoint(map(id, self._touches.storages))
        if was is None or is_read or not hasattr(place.value, "requires_grad"):
            raise self.refusal(
                f"it puts a new array in {place.path} at every call. Update one in place, as "
                "`h.copy_(new)` does."
            )
        self.leftovers.append(place)

    def _check_state(
        self,
        changed: list[Span],
        written_first: list[Span],
        made: dict[int, Span],
        on_host: dict[int, bytes | None],
    ) -> None:
        paths: dict[int, str] = {}
        for key, (array, path) in self._after.arrays.items():
            paths |= {id(span.owner): path for span in self._spans([array])}
            if key in on_host and on_host[key] != host_bytes(array, self._backend.is_simulated):
                raise self.refusal(
                    f"it changes {path}, which is in host memory. Keep that on the GPU; for an "
                    "optimizer, pass capturable=True."
                )
        written = {id(each) for each in (*self._touches.written, *(at.owner for at in changed))}
        if keys := [key for key in made if key in written and key in paths]:
            raise self.refusal(
                f"its first call makes {paths[keys[0]]}, and later calls change it. Call it once "
                "yourself first; with an optimizer, take one step."
            )
        for place in self._before.places.values():  # A closing `zero_grad()` drops these.
            if place.key == "grad" and id(place.value) in self._before.arrays:
                paths |= {id(span.owner): place.path for span in self._spans([place.value])}
        keys = [key for each in written_first if (key := id(each.owner)) not in written]
        if keys and keys[0] in paths and _changes(self._before, self._after):
            raise self.refusal(
                f"only its first call sets {paths[keys[0]]}. Call it once yourself first."
            )

    def refusal(self, reason: str) -> CudaError:
        return CudaError(
            f"{CAPTURE}: {self._name} runs, but cannot be captured: {reason} Or use gpu.run() for "
            "such a function.",
            _CAPTURE_UNSUPPORTED,
        )


def differs(one: NDArray[Any], other: NDArray[Any], share: float = 0) -> bool:
    """Whether by more than that share of its norm, or else than another order of summing would."""
    if one.tobytes() == other.tobytes():
        return False
    wide = np.complex128 if one.dtype.kind == "c" else np.float64
    a, b = (np.nan_to_num(each.astype(wide), posinf=0, neginf=0) for each in (one, other))
    share = share or (3e-2 if one.dtype.itemsize <= 2 else 1e-3)
    if (np.isnan(one.astype(wide)) != np.isnan(other.astype(wide))).any():
        return True
    return bool(np.linalg.norm(a - b) > share * np.linalg.norm(a))


def _saved_beforehand(reach: Reach) -> list[Any]:
    """Few tensors are, since another task may be training what the function leaves alone."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    return [
        x
        for x, _ in reach.arrays.values()
        if not isinstance(x, tensor)
        or not (x.requires_grad or x.numel() > 4096 or id(x) in reach.norm_statistics)
    ]


def _memories_of(arrays: Iterable[tuple[Any, str]]) -> list[tuple[Any, Any, str]]:
    """Each tensor, with another over the memory that it has now, and its path."""
    torch = sys.modules.get("torch")
    plain = (torch.Tensor, torch.nn.Parameter) if torch else ()
    return [
        (array, array.data, path)
        for array, path in arrays
        if type(array) in plain and torch and array.layout is torch.strided and not array.is_nested
    ]


def _rebound(memories: list[tuple[Any, Any, str]]) -> list[tuple[Any, Any, str]]:
    return [each for each in memories if each[0].data_ptr() != each[1].data_ptr()]


def _changes(before: Reach, after: Reach) -> list[Place]:
    """The places that hold something new, among the holders that were there before."""
    changed = []
    for key, place in after.places.items():
        was = before.places.get(key)
        if was is None:
            is_new = id(place.holder) in before.holders
        else:
            is_equal = is_plain(place.value) and are_equal(was.value, place.value)
            is_new = not (was.value is place.value or is_equal)
        if is_new:
            changed.append(place)
    return changed
