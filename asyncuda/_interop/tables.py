"""Arrow's tables and batches, and DataFrames, as a dict of their columns. Neither is imported."""

from collections.abc import Collection
from typing import Any

import numpy as np

from .._util import brief, per_class


@per_class
def is_table(cls: type) -> bool:
    return hasattr(cls, "columns") and (hasattr(cls, "column_names") or hasattr(cls, "dtypes"))


@per_class
def is_pandas(cls: type) -> bool:
    """A DataFrame or a Series. Unlike Arrow's tables, they can be changed in place."""
    return hasattr(cls, "iloc") and hasattr(cls, "equals")


def columns_of(table: Any, skip: Collection[Any], what: str) -> dict[Any, Any]:
    """Numbers become arrays, and text becomes lists."""
    is_arrow = hasattr(type(table), "column_names")
    if any(getattr(getattr(table, "index", None), "names", ())):  # As after `set_index("id")`.
        table = table.reset_index(drop=set(table.index.names) <= set(table.columns))
    names, columns = list(table.column_names if is_arrow else table.columns), {}
    for name in names:
        try:
            if names.count(name) > 1:
                raise ValueError("another has the same name; rename one.")
            columns[name] = table[name] if name in skip else _values_of(table[name])
        except (TypeError, ValueError) as error:
            way_out = f"To leave it where it is, pass skip={brief([name])}."
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{what}: the column {brief(name)}: {error} {way_out}") from None
    return columns


def _values_of(column: Any) -> Any:
    nulls = getattr(column, "null_count", None)
    if nulls is not None:
        nulls = nulls() if callable(nulls) else nulls
    elif not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "fc"):  # NaN is a number.
        nulls = column.isna().sum()
    if nulls:
        raise ValueError(f"it has {nulls:,} nulls, and an array has no mask; fill or drop them.")
    kind = getattr(column, "type", None)
    if hasattr(kind, "list_size") or hasattr(kind, "permutation"):  # Embeddings, or tensors.
        whole = column.combine_chunks() if hasattr(column, "chunks") else column
        if hasattr(kind, "permutation"):
            _values_of(whole.storage)  # It refuses nulls inside.
            return whole.to_numpy_ndarray()
        if isinstance(items := _values_of(whole.flatten()), np.ndarray):
            return items.reshape(len(column), column.type.list_size, *items.shape[1:])
    values = np.asarray(column)
    if not values.dtype.hasobject:
        return values
    kinds = set(map(type, values))
    if kinds <= {str, bytes}:
        return values.tolist()
    if kinds == {np.ndarray} and len({each.shape for each in values}) == 1:
        stacked = np.stack(list(values))
        inner = column.combine_chunks() if hasattr(column, "chunks") else column
        nulls = getattr(getattr(inner, "values", None), "null_count", 0)
        if not (stacked.dtype.hasobject or nulls):
            return stacked
    kind = kind or " and ".join(sorted(each.__name__ for each in kinds))
    raise TypeError(f"it holds {kind}, which is neither numbers of one shape nor text; convert it.")
