"""The corpus: the record files, their catalog, crash recovery and the `Corpus` reader."""

from searchengine.store.reader import Corpus, Document

__all__ = ["Corpus", "Document"]
