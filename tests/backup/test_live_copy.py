"""Repairing and resuming a plain file copy that was taken during a real crawl."""

import shutil
import signal
from contextlib import closing

from searchengine.store.verify import verify_corpus
from tests.cluster.conftest import create_tree_site
from tests.project import Project, wait_until


def test_raw_file_copied_before_the_catalog_and_data_before_the_job(web, project, tmp_path):
    site, urls = create_tree_site(web, 60)
    copy_directory = tmp_path / "copy"
    crawl = project.start_crawl(site, DOWNLOAD_DELAY=0.02)
    wait_until(lambda: len(project.read_records()) >= 10)
    raw_content = (project.data_directory / "doc_raw_0000.bin").read_bytes()
    complete_record_count = raw_content.count(b"\n\x0c\r\t")
    wait_until(lambda: len(project.read_records()) >= complete_record_count + 10)
    crawl.suspend()
    shutil.copytree(project.data_directory, copy_directory / "data")
    (copy_directory / "data/doc_raw_0000.bin").write_bytes(raw_content)
    crawl.process.send_signal(signal.SIGCONT)
    crawl.wait()
    shutil.copytree(project.job_directory, copy_directory / "state")
    site.requests.clear()

    with closing(Project(copy_directory)) as copy:
        assert "verify --rebuild" in copy.crawl(expected_status=1).output
        output = copy.start("verify", "--rebuild").wait().output
        assert f"Records kept: {complete_record_count}." in output
        assert "URLs requeued" in copy.crawl().output
    assert copy.read_pages().keys() == urls
    assert len(site.paths) == len(urls) - complete_record_count
    assert verify_corpus(copy.data_directory).problems == []
    new_ids = [int(doc_id) for doc_id, _ in copy.read_records()[complete_record_count:]]
    assert min(new_ids) > len(urls)
