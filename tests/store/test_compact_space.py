"""The free disk space that a compaction requires."""

import shutil
from types import SimpleNamespace

import pytest

from searchengine.errors import UserError
from searchengine.store.compaction import CompactOptions, compact_corpus
from searchengine.store.verify import verify_corpus
from tests.formats import read_shard, read_shard_ids
from tests.store.corpora import build_write, write_pages
from tests.web import generate_text

PAGE_BYTES = 7000


def limit_disk(monkeypatch, data_dir, free_bytes):
    """Simulate a disk with `free_bytes` free, which increases as the raw files shrink."""

    def measure_raw_files():
        return sum(path.stat().st_size for path in data_dir.glob("doc_raw_*"))

    capacity = measure_raw_files() + free_bytes
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=capacity - measure_raw_files())
    )


def write_versions(data_dir, name, version_count, **options):
    for version in range(version_count):
        text = generate_text((name, version), PAGE_BYTES // 7)
        write_pages(data_dir, build_write(name, text), job=str(version), **options)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_space_is_required_only_for_the_retained_records(tmp_path, monkeypatch, is_compressed):
    write_versions(tmp_path, "a", 10)
    compact_corpus(tmp_path, CompactOptions(keep_seconds=3600, compress=is_compressed))
    limit_disk(monkeypatch, tmp_path, PAGE_BYTES // 2)
    with pytest.raises(UserError, match="for the retained records"):
        compact_corpus(tmp_path, CompactOptions())
    assert len(read_shard(tmp_path)) == 10
    limit_disk(monkeypatch, tmp_path, PAGE_BYTES + 100)
    assert compact_corpus(tmp_path, CompactOptions()).superseded_count == 9
    assert verify_corpus(tmp_path).problems == []


def test_file_that_does_not_fit_is_retried_after_others_free_space(tmp_path, monkeypatch):
    options = {"max_raw_bytes": 4 * PAGE_BYTES + 100}
    for name, version_count in (("a", 1), ("b", 1), ("c", 2), ("d", 4)):
        write_versions(tmp_path, name, version_count, **options)
    limit_disk(monkeypatch, tmp_path, PAGE_BYTES + 200)
    assert compact_corpus(tmp_path, CompactOptions()).file_count == 2
    assert read_shard_ids(tmp_path) == [1, 2, 4, 8]
