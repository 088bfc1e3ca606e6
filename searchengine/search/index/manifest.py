"""The layout of the index directory, and the manifest that names its current generation.

DATA_DIR/index/manifest.json         format version, extractor version, options and generation
DATA_DIR/index/gen-*/state.sqlite    the pages' content and links, and the write queue
DATA_DIR/index/gen-*/terms/          the inverted index
DATA_DIR/index/gen-*/scratch.sqlite  the running indexer's cache of template samples
DATA_DIR/index/purge                 a compaction's request to erase deleted pages from the disk
"""

import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from searchengine.errors import Damaged, NewerFormatError, UserError
from searchengine.extract import EXTRACTOR_VERSION
from searchengine.extract.selectors import ContentSelectors
from searchengine.search.analysis.terms import Dictionary, normalize_text
from searchengine.system import disk
from searchengine.system.key_map import KeyMap

LOCK_NAME = "index.lock"
# Item 0 migrates a manifest from version 1 to 2, and so on. state.sqlite has its own version.
_MIGRATIONS: list[Callable[[dict[str, Any]], dict[str, Any]]] = [
    lambda saved: saved | {"extractor": 1},
    lambda saved: saved | {"selectors": {}},
    lambda saved: saved | {"dictionary": normalize_text(saved["dictionary"])},
]
FORMAT_VERSION = len(_MIGRATIONS) + 1
REBUILD_HINT = "run: searchengine index --rebuild"


class IndexNotFoundError(UserError):
    """No index has been created yet."""


@dataclass(frozen=True, slots=True)
class IndexOptions:
    """The settings that determine a page's terms. Changing one requires a new generation."""

    summary_only: bool = False
    dictionary: Dictionary = ""
    selectors: ContentSelectors = field(default_factory=dict)


OPTIONS_KEYS = KeyMap(
    IndexOptions, summary_only="summaries", dictionary="dictionary", selectors="selectors"
)


@dataclass(frozen=True, slots=True)
class Manifest:
    """One generation of the index: its directory, and how its pages were extracted."""

    directory: Path
    options: IndexOptions
    extractor_version: int = EXTRACTOR_VERSION


def get_index_root(data_dir: Path, *, is_opensearch: bool) -> Path:
    """Return the parent of the index directory, which the functions below take as `data_dir`.

    The local state for OpenSearch has the same layout, without `terms`, in DATA_DIR/opensearch.
    """
    return data_dir / "opensearch" if is_opensearch else data_dir


def get_purge_path(data_dir: Path) -> Path:
    return get_index_directory(data_dir) / "purge"


def get_index_directory(data_dir: Path) -> Path:
    return data_dir / "index"


def get_manifest_path(data_dir: Path) -> Path:
    return get_index_directory(data_dir) / "manifest.json"


def load_manifest(data_dir: Path) -> Manifest:
    """Read the manifest, and migrate an old format in memory. Only the indexer writes it back."""
    path = get_manifest_path(data_dir)
    try:
        saved = orjson.loads(path.read_bytes())
        if saved["version"] > FORMAT_VERSION:
            raise UserError(
                f"{NewerFormatError('the index', saved['version'], FORMAT_VERSION)}; {REBUILD_HINT}"
            )
        for migrate in _MIGRATIONS[saved["version"] - 1 :]:
            saved = migrate(saved)
        options = OPTIONS_KEYS.decode({key: saved[key] for key in OPTIONS_KEYS.keys.values()})
        return Manifest(path.parent / saved["generation"], options, saved["extractor"])
    except FileNotFoundError, NotADirectoryError:
        raise IndexNotFoundError(
            f"there is no index in {data_dir}; run: searchengine index"
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged; {REBUILD_HINT}") from error


def create_generation(data_dir: Path, options: IndexOptions) -> Manifest:
    """Create an empty generation directory, which no reader uses until it is published."""
    directory = get_index_directory(data_dir) / f"gen-{secrets.token_hex(4)}"
    directory.mkdir(parents=True)
    return Manifest(directory, options)


def publish_manifest(data_dir: Path, manifest: Manifest) -> None:
    path = get_manifest_path(data_dir)
    data = orjson.dumps(
        {
            "version": FORMAT_VERSION,
            "extractor": manifest.extractor_version,
            "generation": manifest.directory.name,
            **OPTIONS_KEYS.encode(manifest.options),
        }
    )
    if not path.exists() or path.read_bytes() != data:
        disk.write_atomically(path, [data])


def remove_other_generations(manifest: Manifest) -> None:
    for directory in manifest.directory.parent.glob("gen-*"):
        if directory != manifest.directory:
            shutil.rmtree(directory)
