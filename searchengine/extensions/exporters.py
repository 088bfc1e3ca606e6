"""Feed exporters."""

from collections.abc import Mapping
from typing import Any

from scrapy.exporters import CsvItemExporter

from searchengine.system.terminal import escape_formula


class SpreadsheetSafeCsvExporter(CsvItemExporter):
    """Escapes values, such as page titles, that a spreadsheet would evaluate as formulas."""

    def serialize_field(self, field: Mapping[str, Any], name: str, value: Any) -> Any:
        value = super().serialize_field(field, name, value)
        return escape_formula(value) if isinstance(value, str) else value
