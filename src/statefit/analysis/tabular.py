"""Results that read as a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from statefit.fitting.markup import table, tag

_MOST_ROWS = 60


class Tabular:
    """Gives a record its repr and `to_pandas`, from a title, row labels and columns."""

    def _title(self) -> str:
        raise NotImplementedError

    def _table(self) -> tuple[Sequence[Any], dict[str, Any]]:
        raise NotImplementedError

    def _remarks(self) -> list[str]:
        return []

    def to_pandas(self) -> Any:
        import pandas

        labels, columns = self._table()
        return pandas.DataFrame(columns, index=list(labels))

    def _shown(self) -> tuple[list[list[str]], list[str]]:
        """The columns as text, each with its heading, and the lines below them."""
        labels, columns = self._table()
        shown = range(min(len(labels), _MOST_ROWS))
        cells = [["", *(str(labels[i]) for i in shown)]]
        cells += [[name, *(_cell(column[i]) for i in shown)] for name, column in columns.items()]
        more = [f"... and {len(labels) - _MOST_ROWS} more rows; see to_pandas()"]
        return cells, more * (len(labels) > _MOST_ROWS) + self._remarks()

    def _repr_html_(self) -> str:
        cells, remarks = self._shown()
        head, *rows = zip(*cells, strict=True)
        return tag(
            "div", tag("p", self._title()), table(head, rows), *(tag("p", r) for r in remarks)
        )

    def __repr__(self) -> str:
        cells, remarks = self._shown()
        widths = [max(map(len, column)) for column in cells]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in zip(*cells, strict=True)
        ]
        return "\n".join([self._title(), *lines, *remarks])


def _cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float | complex | np.inexact) else str(value)
