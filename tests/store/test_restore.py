"""Rolling a URL back to an earlier row with `CorpusWriter.restore_pages`."""

from contextlib import closing

from searchengine.store import Corpus
from searchengine.store.writer import CorpusWriter
from tests.store.corpora import build_write, write_pages

URL = build_write(1).url


def get_row(directory):
    with Corpus(directory) as corpus:
        return corpus.get_pages([URL])[URL]


def test_row_without_digest_rolls_back_a_first_visit(tmp_path):
    with closing(CorpusWriter(tmp_path, job="one")) as writer:
        writer.write_pages([build_write(1, "<p>Challenge")])
        writer.restore_pages([get_row(tmp_path)._replace(digest=None)])
        with Corpus(tmp_path) as corpus:
            assert list(corpus) == []
        assert writer.write_pages([build_write(1)])[0].outcome == "stored"
    assert get_row(tmp_path).digest == build_write(1).digest


def test_row_of_a_dropped_record_leaves_no_page(tmp_path):
    with closing(CorpusWriter(tmp_path, job="one")) as writer:
        writer.write_pages([build_write(1, "<p>Challenge")])
        writer.restore_pages([get_row(tmp_path)._replace(digest="0" * 64, etag='"old"')])
    row = get_row(tmp_path)
    assert (row.digest, row.doc_id, row.etag) == (None, 0, None)


def test_restored_row_supersedes_a_later_row_in_another_shard(tmp_path):
    write_pages(tmp_path, build_write(1), first_id=1)
    original = get_row(tmp_path)
    with (
        closing(CorpusWriter(tmp_path, job="two", reserve_ids=lambda *_: 10)) as first,
        closing(
            CorpusWriter(
                tmp_path, job="two", reserve_ids=lambda _, highest_id: max(20, highest_id + 1)
            )
        ) as second,
    ):
        second.write_pages([build_write(1, "<p>Challenge")])
        first.restore_pages([original])
        assert get_row(tmp_path).digest == original.digest
        assert second.write_pages([build_write(1, "<p>Edited")])[0].outcome == "stored"
    assert get_row(tmp_path).doc_id == 21


def test_job_stores_a_url_again_after_its_own_row_is_restored(tmp_path):
    with closing(CorpusWriter(tmp_path, job="one")) as writer:
        writer.write_pages([build_write(1)])
        writer.restore_pages([get_row(tmp_path)])
        assert writer.write_pages([build_write(1, "<p>Edited")])[0].outcome == "stored"
