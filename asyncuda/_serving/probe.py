"""Tries `fn` at entry, to learn its result's form and to check that it may be batched."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._cuda.backend import Backend
from .._models.study import Study, differs
from .._structures.kinds import items_of, kind_of
from .._structures.state import are_equal
from .._turns.stream import current_stream
from .answers import Answers, Result, bring_down
from .samples import BATCHER, Parts, Samples
from .shapes import Shapes

_NEIGHBOURS = 3
# The share of an answer's norm that rounding may account for, by the coarsest dtype in the model.
# At one shape the same kernels run. At another, they sum in another order.
_AT_ONE_SHAPE = {"bfloat16": 1e-2, "float16": 2e-3, "": 1e-4}
_AT_ANOTHER_LENGTH = {"bfloat16": 5e-2, "float16": 1e-2, "": 2e-3}
_AT_ANOTHER_SIZE = {"bfloat16": 1e-1, "float16": 3e-2, "": 1e-2}


class Trial(NamedTuple):
    samples: list[Parts]
    length: int


class Probe:
    def __init__(
        self, samples: Samples, shapes: Shapes, example: Parts, length: int, *, checks: bool
    ) -> None:
        lengths = shapes.lengths
        # Two lengths are needed, so the example is cut to fit below the longest.
        short = lengths[min(shapes.bucket_of(length), len(lengths) - 2)]
        if len(lengths) == 1:
            short = length if length < lengths[0] else (length + 1) // 2
        self._length, self._checks = min(length, short), checks
        example = samples.cut(example, self._length)
        usual = lengths[0] if len(lengths) == 1 else short
        rows = min(1 + _NEIGHBOURS, shapes.most_rows[shapes.bucket_of(usual)])
        self.trials = {"alone": Trial([example], usual)}
        if rows > 1:
            self.trials["equals"] = Trial([example] * rows, usual)
        if rows > 1 and checks:
            dice = np.random.default_rng(0)
            others = [samples.shuffled(example, dice) for _ in range(8 * rows)]
            others = [
                each for each in others if any(each[at] != example[at] for at in samples.arrays)
            ]
            # Shuffling cannot change single numbers, so samples of nothing else go unchecked.
            if not others and samples.has_axes():
                raise ValueError(
                    f"{BATCHER}: shuffling the example's values changes nothing, so it cannot show "
                    "whether one request affects another. Pass a realistic one, such as a real "
                    "sentence's tokens, or check=False."
                )
            if others:
                self.trials["others"] = Trial([*(others * rows)[: rows - 1], example], usual)
        if usual != shapes.longest:
            self.trials["padded"] = Trial([example], shapes.longest)
        if 0 < self._length < usual:  # A maximum or an LSTM is upset by any padding alike.
            self.trials["unpadded"] = Trial([example], self._length)

    def run(self, fn: Callable[[Any], Any], name: str, backend: Backend, *batches: Any) -> Answers:
        """On a run thread, with a batch for each of `trials`.

        The model's state stays as it was, apart from what only a first call sets up.
        """
        stream, results = current_stream().handle, dict[str, Result]()
        study = first = Study(fn, name, backend, stream, [])
        is_changed = True
        try:
            for trial, batch in zip(self.trials, batches, strict=True):
                if results and study is first:
                    study, is_changed = Study(fn, name, backend, stream, []), False
                try:
                    results[trial] = bring_down(study.call(partial(fn, batch)), backend, stream)
                except Exception as error:
                    if trial != "unpadded":  # It may take only the lengths that were named.
                        is_changed = True
                        _add_advice(error, study, batch)
                        raise
                is_changed |= study is not first and study.restore()
        finally:
            if (study is not first and study.undo()) or is_changed:
                first.undo()
        row_lists = self._row_lists(results)
        results = {trial: result.with_whole(row_lists) for trial, result in results.items()}
        answers, usual = Answers(results["alone"], row_lists), self.trials["alone"].length
        for trial, result in results.items():
            answers.check_rows(result, len(self.trials[trial].samples))
            if trial in ("equals", "padded", "unpadded"):
                answers.learn_axes(result, (usual, self.trials[trial].length))
        if self._checks:
            self._check(answers, results, first)
        return answers

    def _row_lists(self, results: dict[str, Result]) -> list[str]:
        """The paths of the outermost lists that had as many items as each batch had rows."""
        found, one = list[str](), results["alone"]
        for path in one.list_lengths:
            if not path.startswith(tuple(found)) and all(
                result.list_lengths.get(path) == len(self.trials[trial].samples)
                for trial, result in results.items()
            ):
                found.append(path)
        if "equals" in results:
            return found
        # Where every batch has one row, `[features]` is taken for a batch's array in a list.
        return [path for path in found if f"{path}[0]" not in one.paths]

    def _check(self, answers: Answers, results: dict[str, Result], study: Study) -> None:
        mixes = "it mixes the rows of a batch, as a mean or a softmax over the first axis does"
        if study.is_training():
            mixes = "the model is in training mode; call model.eval()"
        mask = (
            "a mask is missing, or it reads past a sample's end, as `[:, -1]` does; add an array "
            "of ones to each sample, pad that with 0, and use it"
        )
        coarsest = next(each for each in _AT_ONE_SHAPE if not each or each in study.dtypes())
        for one, other, shares, what, cause in (
            ("equals", "others", _AT_ONE_SHAPE, "the other rows of its batch", mixes),
            ("alone", "equals", _AT_ANOTHER_SIZE, "the size of its batch", mixes),
            ("alone", "padded", _AT_ANOTHER_LENGTH, "how far it is padded", mask),
            ("alone", "unpadded", _AT_ANOTHER_LENGTH, "whether it is padded", mask),
        ):
            if one not in results or other not in results:
                continue
            first, second = (self._examples_answer(answers, results, each) for each in (one, other))
            for at in range(len(first)):
                if _differs(first[at], second[at], shares[coarsest]):
                    raise ValueError(
                        f"{BATCHER}: the example's result{results[one].paths[at]} depends on "
                        f"{what}. Most likely {cause}. If it is meant to vary, pass check=False."
                    )

    def _examples_answer(
        self, answers: Answers, results: dict[str, Result], trial: str
    ) -> list[Any]:
        lengths = [self._length] * len(self.trials[trial].samples)
        return [
            each[-1] for each in answers.columns(results[trial].leaves, lengths, must_copy=True)
        ]


def _differs(one: Any, other: Any, share: float) -> bool:
    """For one value of an answer: an array, or whatever a list has for its row."""
    with suppress(ValueError):  # Ragged lists are no array.
        a, b = np.asarray(one), np.asarray(other)
        if a.dtype.kind not in "OUS" and b.dtype.kind not in "OUS":
            return a.shape != b.shape or differs(a, b, share)
    if (kind := kind_of(type(one))) is None or type(other) is not type(one):
        return not (are_equal(one, other) or np.array_equal(one, other))
    (keys, items), (other_keys, others) = items_of(one, kind), items_of(other, kind)
    return keys != other_keys or any(map(partial(_differs, share=share), items, others))


def _add_advice(error: Exception, study: Study, batch: object) -> None:
    if "DeviceArray" in str(error):
        error.add_note(f"To give fn tensors, pass convert=asyncuda.to_torch to {BATCHER}.")
    elif "training" in str(error) and study.is_training():
        error.add_note("The model is in training mode; call model.eval() first.")
    else:
        given = Result(batch)
        shapes = [
            f"batch{path} has shape {tuple(leaf.shape)}"
            for path, leaf in zip(given.paths, given.leaves, strict=True)
            if hasattr(leaf, "shape")
        ]
        error.add_note(
            f"{BATCHER} called fn(batch), where {', '.join(shapes)}. It adds the first axis, so "
            "give it samples without one. For a model that takes keywords, pass "
            "`lambda batch: model(**batch)`."
        )
