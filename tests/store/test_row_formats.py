"""The field order of catalog rows, which the journal and a host's state store as lists."""

from contextlib import closing

import pytest

from searchengine.store.catalog import (
    CATALOG_NAME,
    DOC_COLUMNS,
    PAGE_COLUMNS,
    Catalog,
    DocRow,
    PageRow,
)
from searchengine.store.recovery import read_journal

# One group, as the first release wrote it. No two fields of a row have the same value.
JOURNAL = b"""[
    [[7, "http://a.test/", "d1", 2, 30, 400, 5.5, "gbk", "noarchive", "http://a.test/c", "j"]],
    [["http://a.test/", "d1", 7, "j", 5.5, 1.5, 3, "e", "m", "gbk", "noarchive"]]
]"""


def test_journal_rows_keep_their_field_order(tmp_path):
    (tmp_path / "last_group.json").write_bytes(JOURNAL)
    journal = read_journal(tmp_path)
    common = {"url": "http://a.test/", "digest": "d1", "job": "j"}
    assert journal.docs[7] == DocRow(
        id=7,
        file_number=2,
        offset=30,
        size=400,
        fetched_at=5.5,
        charset="gbk",
        directives="noarchive",
        canonical="http://a.test/c",
        **common,
    )
    assert journal.pages["http://a.test/"] == PageRow(
        doc_id=7,
        checked_at=5.5,
        first_seen_at=1.5,
        change_count=3,
        etag="e",
        last_modified="m",
        charset="gbk",
        directives="noarchive",
        **common,
    )


@pytest.mark.parametrize(("table", "columns"), [("docs", DOC_COLUMNS), ("pages", PAGE_COLUMNS)])
def test_rows_are_read_in_the_column_order_in_which_they_are_inserted(tmp_path, table, columns):
    with closing(Catalog(tmp_path / CATALOG_NAME, create=True)) as catalog:
        table_info = catalog.db.connection.execute(f"PRAGMA table_info({table})").fetchall()
    assert [column[1] for column in table_info] == columns.split(", ")
