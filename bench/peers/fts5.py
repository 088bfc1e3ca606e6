"""The search baseline: lxml and jieba on every core, and SQLite FTS5 with BM25 ranking.

python -m bench.peers.fts5 index DATA_DIR FILE
python -m bench.peers.fts5 serve FILE
"""

import logging
import socket
import sqlite3
import sys
from itertools import batched
from multiprocessing import get_context

import jieba
import lxml.html
from aiohttp import web

from searchengine.store import Corpus
from searchengine.system.process_pool import get_default_process_count

jieba.setLogLevel(logging.ERROR)


def _tokenize_page(page: tuple[str, bytes]) -> tuple[str, str, str]:
    """Return the URL, segmented title and segmented text of a ``(url, body)`` pair."""
    url, body = page
    tree = lxml.html.document_fromstring(body)
    text = " ".join(tree.xpath("//body//text()[not(parent::script or parent::style)]"))
    title = tree.findtext(".//title") or ""
    return url, " ".join(jieba.cut_for_search(title)), " ".join(jieba.cut_for_search(text))


def build_index(data_directory: str, database_path: str) -> None:
    jieba.initialize()
    with (
        get_context("fork").Pool(get_default_process_count()) as pool,
        Corpus(data_directory) as corpus,
    ):
        db = sqlite3.connect(database_path)
        db.execute(
            "CREATE VIRTUAL TABLE pages USING fts5(url UNINDEXED, title, body, tokenize=porter)"
        )
        pages = ((page.url, page.body) for page in corpus)
        for batch in batched(pages, 5000, strict=False):
            db.executemany(
                "INSERT INTO pages VALUES (?, ?, ?)", pool.imap(_tokenize_page, batch, 50)
            )
        db.commit()
        pool.close()
        pool.join()


def serve_index(database_path: str) -> None:
    """Serve ``/api/search`` from ``database_path``, doing the same work as searchengine.

    A query matches the pages that have all of its words or, if there are none, any of them. The
    response has the number of matches, and the top ten with snippets.
    """
    jieba.initialize()
    db = sqlite3.connect(database_path)
    db.execute("PRAGMA mmap_size = 4000000000")
    top_results_sql = (
        "SELECT url, title, snippet(pages, 2, '<b>', '</b>', '…', 32) FROM pages"
        " WHERE pages MATCH ? AND rank MATCH 'bm25(0, 3, 1)' ORDER BY rank LIMIT 10"
    )

    async def handle_search(request: web.Request) -> web.Response:
        words = [f'"{word}"' for word in jieba.cut(request.query["q"]) if word.isalnum()] or ['""']
        for query in (" AND ".join(words), " OR ".join(words)):
            rows = db.execute(top_results_sql, [query]).fetchall()
            if rows:
                break
        [(total,)] = db.execute("SELECT count(*) FROM pages WHERE pages MATCH ?", [query])
        return web.json_response({"total": total, "results": rows})

    app = web.Application()
    app.router.add_get("/api/search", handle_search)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    web.run_app(app, sock=listener, print=None)


if __name__ == "__main__":
    {"index": build_index, "serve": serve_index}[sys.argv[1]](*sys.argv[2:])
