"""One trial of the `backups` benchmark."""

import random

import pytest

from bench.robustness.backups import run_trial


@pytest.mark.timeout(400)
def test_backup_taken_during_run_resumes_elsewhere_with_every_page(tmp_path):
    result = run_trial(tmp_path, random.Random(1), page_count=50)
    assert result.stored_count > 0
    assert +result.faults == {}
