"""Opens the indexer and the searcher that the settings describe."""

from functools import partial
from typing import TYPE_CHECKING

from scrapy.settings import BaseSettings

from searchengine.config.job_record import JobRecord
from searchengine.config.project import FILE_PRIORITY, read_project_file
from searchengine.config.values import SettingValues, get_bool, get_dict, get_path
from searchengine.errors import InvalidInputError

if TYPE_CHECKING:
    from searchengine.search.index.indexer import ClusterTarget, Indexer
    from searchengine.search.index.progress import IndexProgress
    from searchengine.search.query.searcher import Searcher

# The settings that an index stores, each with the value that resets it.
_INDEX_DEFAULTS = {"INDEX_USER_DICT": "", "INDEX_SUMMARY_ONLY": False, "CONTENT_SELECTORS": {}}


def reset_deleted_index_settings(settings: BaseSettings) -> None:
    """Reset each index setting to its default if its line was deleted from searchengine.toml."""
    if read_project_file().is_empty:
        return
    data_dir = str(get_path(settings, "DATA_DIR"))
    with JobRecord.edit_locked() as record:
        names_in_file = []
        for name, default in _INDEX_DEFAULTS.items():
            if settings[name] is None and name in record.index_settings.get(data_dir, ()):
                settings.set(name, default, FILE_PRIORITY)
            if settings[name] is not None and settings.getpriority(name) == FILE_PRIORITY:
                names_in_file.append(name)
        if names_in_file or data_dir in record.index_settings:
            record.index_settings[data_dir] = names_in_file


def build_cluster_target(settings: SettingValues) -> ClusterTarget | None:
    """Return the writer factory for OPENSEARCH_URL, or None for the embedded index."""
    if not (url := settings["OPENSEARCH_URL"]):
        return None
    from searchengine.search.opensearch.connection import Connection
    from searchengine.search.opensearch.writer import OpenSearchWriter

    return partial(OpenSearchWriter, Connection(str(url)))


def open_indexer(
    settings: BaseSettings, progress: IndexProgress, *, rebuild: bool = False, wait: bool = False
) -> Indexer:
    """Return an indexer with the options in `settings`. With `wait`, wait for a corpus."""
    from searchengine.extract.selectors import validate_selectors
    from searchengine.search.analysis.terms import read_dictionary
    from searchengine.search.index.indexer import Indexer, wait_for_corpus

    reset_deleted_index_settings(settings)
    dictionary = summary_only = selectors = None
    if settings["INDEX_USER_DICT"] is not None:
        path = get_path(settings, "INDEX_USER_DICT")
        dictionary = read_dictionary(path) if settings["INDEX_USER_DICT"] else ""
    if settings["INDEX_SUMMARY_ONLY"] is not None:
        summary_only = get_bool(settings, "INDEX_SUMMARY_ONLY")
    if settings["CONTENT_SELECTORS"] is not None:
        selectors = validate_selectors(get_dict(settings, "CONTENT_SELECTORS"))
    worker_count = str(settings["INDEX_WORKERS"] or 0)
    if not (worker_count.isdecimal() and int(worker_count) <= 64):
        raise InvalidInputError(
            f"INDEX_WORKERS must be from 1 to 64, or 0 for one on each core, not {worker_count}"
        )
    cluster = build_cluster_target(settings)
    data_dir = get_path(settings, "DATA_DIR")
    if wait:
        wait_for_corpus(data_dir, progress)
    return Indexer(
        data_dir,
        summary_only=summary_only,
        dictionary=dictionary,
        selectors=selectors,
        rebuild=rebuild,
        cluster=cluster,
        worker_count=int(worker_count),
        progress=progress,
    )


def open_searcher(settings: SettingValues) -> Searcher:
    from searchengine.search.query.searcher import Searcher

    data_dir = get_path(settings, "DATA_DIR")
    if not (url := settings["OPENSEARCH_URL"]):
        return Searcher(data_dir)
    from searchengine.search.opensearch.engine import OpenSearchEngine

    return Searcher(OpenSearchEngine(str(url), data_dir))
