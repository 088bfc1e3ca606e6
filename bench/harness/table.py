"""Prints benchmark results as Markdown tables, one row at a time."""

from collections.abc import Sequence
from statistics import median

_MIN_NUMBER_WIDTH = 6


class Table:
    """A Markdown table whose header is printed when it is created.

    The first ``label_count`` columns are left-aligned text, and the others right-aligned numbers.
    """

    def __init__(self, *headings: str, label_count: int = 1, label_width: int = 12) -> None:
        self._format_specs = []
        separators = []
        for index, heading in enumerate(headings):
            is_label = index < label_count
            width = max(len(heading), label_width if is_label else _MIN_NUMBER_WIDTH)
            self._format_specs.append(f"<{width}" if is_label else f">{width}")
            separators.append("-" * (width - 1) + ("-" if is_label else ":"))
        self.print_row(*headings)
        self.print_row(*separators)

    def print_row(self, *cells: object) -> None:
        """Print ``cells`` as one row, leaving any remaining columns empty."""
        padded_cells = [*map(str, cells), *[""] * (len(self._format_specs) - len(cells))]
        print("|", " | ".join(map(format, padded_cells, self._format_specs)), "|", flush=True)


def format_ratio_cells(rates: Sequence[float], baseline_rates: Sequence[float]) -> tuple[str, str]:
    """Format the median and the range of the per-round ratios of ``rates`` to ``baseline_rates``.

    A cell is empty if there are too few rounds to compute it.
    """
    ratios = [rate / baseline for rate, baseline in zip(rates, baseline_rates, strict=False)]
    return (
        f"{median(ratios):.2f}" if ratios else "",
        f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "",
    )
