"""Tries `fn` at entry, to learn its result's form and to check that it may be batched."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._cuda.backend import Backend
from .._interop.pytorch import is_tensor_type
from .._models.capture_checks import Study, differs
from .._structures.kinds import SCALARS, items_of, kind_of
from .._turns.stream import current_stream
from .answers import Answers, Result, bring_down
from .samples import BATCHER
from .trial_batches import Example

# The share of an answer's norm that rounding may account for, by the coarsest dtype in the model.
# At one shape the same kernels run. At another, they sum in another order.
_AT_ONE_SHAPE = {"bfloat16": 1e-2, "float16": 2e-3, "": 1e-4}
_AT_ANOTHER_LENGTH = {"bfloat16": 5e-2, "float16": 1e-2, "": 2e-3}
_AT_ANOTHER_SIZE = {"bfloat16": 1e-1, "float16": 3e-2, "": 1e-2}
_UNLIKELY = 1e-5  # Below this, float16 has few digits left.
_MOST_DEPTH = 6  # Objects may refer to each other in a circle.


class Probe:
    def __init__(self, example: Example, *, checks: bool) -> None:
        self.trials, self._checks = example.trials(checks=checks), checks
        self._length = example.tried_length

    def run(self, fn: Callable[[Any], Any], name: str, backend: Backend, *batches: Any) -> Answers:
        """On a run thread, with a batch for each of `trials`.

        The model's state stays as it was, apart from what only a first call sets up.
        """
        stream, results = current_stream().handle, dict[str, Result]()
        study = first = Study([(fn, name)], backend, stream, [])
        is_changed = True
        try:
            for (trial, planned), batch in zip(self.trials.items(), batches, strict=True):
                if self._is_needless(trial, results):
                    continue
                if results and study is first:
                    study, is_changed = Study([(fn, name)], backend, stream, []), False
                try:
                    results[trial] = bring_down(study.call(partial(fn, batch)), backend, stream)
                except Exception as error:
                    if not planned.may_fail:
                        is_changed = True
                        error.add_note(_advice(error, trial, study, batch))
                        raise
                is_changed |= study is not first and study.restore()
        finally:
            if (study is not first and study.undo()) or is_changed:
                first.undo()
        answers = self._learn(results)
        if self._checks:
            self._check(answers, results, first)
        return answers

    def _is_needless(self, trial: str, results: dict[str, Result]) -> bool:
        """With `max_batch=1`, two rows serve only to tell what a list of one item stands for."""
        is_extra = trial == "equals" and self.trials[trial].may_fail
        return is_extra and 1 not in results["alone"].list_lengths.values()

    def _learn(self, results: dict[str, Result]) -> Answers:
        """It leaves in `results` those that can be compared."""
        row_lists, usual = self._row_lists(results), self.trials["alone"].length
        has_company = not self.trials["equals"].may_fail
        if not has_company:
            results.pop("equals", None)
        results |= {trial: result.with_whole(row_lists) for trial, result in results.items()}
        answers = Answers(results["alone"], row_lists)
        for trial, result in results.items():
            answers.check_rows(result, len(self.trials[trial].samples))
            if trial in ("equals", "padded", "unpadded"):
                answers.learn_axes(result, (usual, self.trials[trial].length))
        if self._checks and has_company:
            answers.fix_shapes(results.values())
        return answers

    def _row_lists(self, results: dict[str, Result]) -> list[str]:
        """The paths of the outermost lists that had as many items as each batch had rows."""
        found: list[str] = []
        for path in results["alone"].list_lengths:
            if not any(path.startswith(f"{outer}[") for outer in found) and all(
                results[trial].list_lengths.get(path) == len(self.trials[trial].samples)
                for trial in results.keys() & {"alone", "equals"}
            ):
                found.append(path)
        if "equals" in results:
            return found
        # The function takes only one row, so `[features]` is read as a batch's array in a list.
        one = results["alone"]
        pairs = zip(one.paths, one.leaves, strict=True)
        batches = {path for path, leaf in pairs if getattr(leaf, "shape", ())[:1] == (1,)}
        return [path for path in found if f"{path}[0]" not in batches]

    def _check(self, answers: Answers, results: dict[str, Result], study: Study) -> None:
        mixes = "it mixes the rows of a batch, as a mean or a softmax over the first axis does"
        draws = "it draws random numbers"
        if study.draws():
            mixes = draws
        if study.is_training():
            mixes = draws = "the model is in training mode; call model.eval()"
        mask = (
            "a mask is missing, or it reads past a sample's end, as `[:, -1]` and `generate` do; "
            "add an array of ones to each sample, pad that with 0, and use it"
        )
        whole = (
            "it takes a maximum or a length over the whole batch, sorts the rows and does not undo "
            "that, or pads texts to one length and then lacks a mask or returns the padding"
        )
        if answers.row_lists:
            mask += ", and cut each row's item to that length"
        coarsest = next(each for each in _AT_ONE_SHAPE if not each or each in study.dtypes())
        for one, other, shares, what, cause in (
            ("alone", "again", _AT_ONE_SHAPE, "chance", draws),
            ("equals", "others", _AT_ONE_SHAPE, "the other rows of its batch", mixes),
            ("alone", "equals", _AT_ANOTHER_SIZE, "the size of its batch", mixes),
            ("alone", "padded", _AT_ANOTHER_LENGTH, "how far it is padded", mask),
            ("alone", "unpadded", _AT_ANOTHER_LENGTH, "whether it is padded", mask),
            ("lesser", "lesser first", _AT_ANOTHER_SIZE, "the samples beside it", whole),
            ("lesser", "lesser last", _AT_ANOTHER_SIZE, "the samples beside it", whole),
        ):
            if one not in results or other not in results:
                continue
            row = 0 if other == "lesser first" else -1
            first, second = (self._answer(answers, results, each, row) for each in (one, other))
            for at in range(len(first)):
                if _differs(first[at], second[at], shares[coarsest]):
                    raise ValueError(
                        f"{BATCHER}: the example's result{results[one].paths[at]} depends on "
                        f"{what}. Most likely {cause}. If it is meant to vary, pass check=False."
                    )

    def _answer(
        self, answers: Answers, results: dict[str, Result], trial: str, row: int
    ) -> list[Any]:
        samples, _, _, length = self.trials[trial]
        lengths = [length or self._length] * len(samples)
        columns = answers.columns(results[trial].leaves, lengths, must_copy=True)
        return [each[row] for each in columns]


def _differs(one: Any, other: Any, share: float, depth: int = _MOST_DEPTH) -> bool:
    """For one value of an answer: an array, or whatever a list has for its row."""
    if one is other or not depth:
        return False
    if is_tensor_type(type(one)) and is_tensor_type(type(other)):  # Inside an object.
        one, other = one.tolist(), other.tolist()
    a, b = _as_numbers(one), _as_numbers(other)
    if a is not None and b is not None:
        return a.shape != b.shape or differs(a, b, share) or _odds_differ(a, b, share)
    if type(one) is not type(other) or type(one) in SCALARS or isinstance(one, set | frozenset):
        return bool(np.any(one != other))
    if kind := kind_of(type(one)):
        (keys, items), (other_keys, others) = items_of(one, kind), items_of(other, kind)
        compare = partial(_differs, share=share, depth=depth - 1)
        return keys != other_keys or any(map(compare, items, others))
    return _differs(getattr(one, "__dict__", None), getattr(other, "__dict__", None), share, depth)


def _as_numbers(value: object) -> NDArray[Any] | None:
    with suppress(Exception):  # Ragged lists are no array, and an object may refuse in any way.
        array = np.asarray(value)
        return None if array.dtype.kind in "OUS" else array
    return None


def _odds_differ(one: NDArray[Any], other: NDArray[Any], share: float) -> bool:
    """A sure softmax hardly moves, so probabilities are compared by their logarithms too."""
    if not (one.size and one.ndim and one.shape[-1] > 1 and "float" in one.dtype.name):
        return False
    both = np.array([one, other], np.float64)
    if (both < 0).any() or not np.allclose(both.sum(-1), 1, atol=1e-2):
        return False
    first, second = np.log(both + _UNLIKELY)
    return differs(first, second, share)


def _advice(error: Exception, trial: str, study: Study, batch: object) -> str:
    if trial == "others":
        return (
            f"fn took the example, but not the other rows that {BATCHER} made from it for its "
            "check. If fn is right to refuse those, pass check=False."
        )
    if "DeviceArray" in str(error):
        return f"To give fn tensors, pass convert=asyncuda.to_torch to {BATCHER}."
    if "training" in str(error) and study.is_training():
        return "The model is in training mode; call model.eval() first."
    given = Result(batch)
    found = [
        f"batch{path} is {leaf.dtype} of shape {tuple(leaf.shape)}"
        if hasattr(leaf, "shape")
        else f"batch{path} is a {type(leaf).__name__}"
        for path, leaf in zip(given.paths, given.leaves, strict=True)
    ]
    keywords = " To pass keywords, write `lambda batch: model(**batch)`."
    return (
        f"{BATCHER} called fn(batch), where {', '.join(found)}. A batch has the example's dtypes, "
        f"and one axis more.{keywords * isinstance(batch, Mapping)}"
    )
