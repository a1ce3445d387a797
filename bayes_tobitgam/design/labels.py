"""The display labels that replace column names in plots, summaries and reports."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from ..data.columns import resolve_column_name
from ..data.response_spec import ResponseSpec
from ..exceptions import DataError, TobitGAMError
from ..utils.validation import format_value, format_values


@dataclass(frozen=True)
class DisplayLabels:
    """A callable that substitutes `labels`, a mapping from column names to display text."""

    labels: dict[str, str]
    response_spec: ResponseSpec

    def __call__(self, expression: str) -> str:
        """Return a column name, or an expression such as log(flow), with labels substituted."""
        if expression in self.labels or not self.labels:
            return self.labels.get(expression, expression)
        alternatives = "|".join(map(re.escape, sorted(self.labels, key=len, reverse=True)))
        pattern = rf"(?<![\w.])`?({alternatives})`?(?![\w(])"
        return re.sub(pattern, lambda match: self.labels[match[1]], expression)

    @property
    def response_label(self) -> str:
        """The label of the response on its original scale."""
        columns = self.response_spec.value_columns
        default_label = columns[0] if len(columns) == 1 else "response"
        return next((self.labels[name] for name in columns if name in self.labels), default_label)

    @property
    def transformed_response_label(self) -> str:
        """The label of the response on the transformed scale, on which the model is fitted."""
        return self.response_spec.transform.format_label(self.response_label)


def validate_display_labels(labels: object) -> dict[str, str]:
    """Return the `labels` argument as a dict, with whitespace stripped from its keys."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or not all(
        isinstance(text, str) for pair in labels.items() for text in pair
    ):
        raise TobitGAMError(
            'labels= must be a dict of text, such as {"no3": "Nitrate (mg/L)"}; got '
            f"{format_value(labels)}."
        )
    return {name.strip(): text for name, text in labels.items()}


def match_display_labels(
    labels: dict[str, str], data: pd.DataFrame, model_columns: list[str]
) -> dict[str, str]:
    """Return `labels` with each key spelled as in `model_columns`, if the model uses it."""
    if not labels:
        return {}
    unknown_names = [name for name in labels if resolve_column_name(data, name) not in data]
    if unknown_names:
        raise DataError(
            f"labels= has unknown keys {format_values(unknown_names)}, but the columns are "
            f"{format_values(data.columns, 30)}."
        )
    model_names = {resolve_column_name(data, name): name for name in model_columns}
    return {
        model_names.get(resolve_column_name(data, name), name): text
        for name, text in labels.items()
    }
