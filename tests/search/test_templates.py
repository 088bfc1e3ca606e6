"""A site's template is excluded from the extracted text and from the index."""

import pickle

import pytest

from searchengine.errors import InvalidInputError
from searchengine.store import Corpus
from tests.extract.pages import make_article_page, make_link_list, make_paragraph
from tests.search.conftest import make_url

NAMES = ["Floods", "Harvest", "Elections", "Bridges", "Ferries", "Schools", "Markets"]
ARTICLES = {name: make_article_page(name) for name in NAMES}
TEMPLATE_WORDS = ["editors", "Newspapers", "Crossword", "modified", "estuary", "emblem", "Courier"]


def read_document(engine, name, **options):
    with Corpus(engine.data_dir, **options) as corpus:
        return corpus.get(make_url(name))


def test_template_is_in_neither_the_text_nor_the_index(engine):
    engine.update_index(ARTICLES)
    doc = read_document(engine, "Floods")
    assert doc.text == "\n\n".join(["Floods", *(make_paragraph(f"Floods{n}") for n in range(3))])
    assert (doc.title, doc.description) == ("Floods", None)
    assert doc.markdown == f"## {doc.text}"
    assert pickle.loads(pickle.dumps(read_document(engine, "Floods"))).article == doc.article
    assert {word: engine.find_urls(word) for word in TEMPLATE_WORDS} == {
        word: [] for word in TEMPLATE_WORDS
    }
    assert engine.find_urls("floods") == ["Floods"]


def test_first_pages_are_reparsed_when_the_template_is_detected(engine):
    engine.update_index({"Floods": ARTICLES["Floods"]})
    assert engine.find_urls("editors") == ["Floods"]
    for name in NAMES[1:]:
        engine.update_index({name: ARTICLES[name]})
    assert engine.find_urls("editors") == []
    assert engine.searcher.count_pages() == len(NAMES)


def test_site_section_has_its_own_template(engine):
    note = "<p>Prices in this shop include tax, and delivery takes three working days.</p>"
    shop = {
        f"shop/{n}": make_article_page(f"Item {n}", f"<p>{make_paragraph(n)}</p>{note}")
        for n in range(25)
    }
    engine.update_index({f"news{n}": make_article_page(f"News {n}") for n in range(250)} | shop)
    assert engine.find_urls("delivery") == []


@pytest.mark.parametrize("page_count", [3, 12])
def test_duplicates_and_thread_pages_keep_their_shared_text(engine, page_count):
    shared = f"<p>{make_paragraph('first post')} Quokka.</p>"
    duplicates = {
        f"copy{n}": make_article_page("Floods", shared, head=f"<!-- {n} -->")
        for n in range(page_count)
    }
    thread = {
        f"http://forum.test/{n}": make_article_page(
            "Floods", f"{shared}<p>{make_paragraph(n, 5)}</p>"
        ).replace(" - Town", f" - Page {n} - Town")
        for n in range(page_count)
    }
    engine.update_index(duplicates | thread)
    assert len(engine.find_urls("quokka", fold=False, limit=50)) == 2 * page_count


def test_article_quoted_by_other_pages_keeps_its_text(engine):
    lead = f"<p>{make_paragraph('lead')} Quokka.</p>"
    list_pages = {
        name: make_article_page(name, lead + make_link_list("Floods"))
        for name in ("Home", "Tags", "Archive")
    }
    engine.update_index(ARTICLES | list_pages | {"Floods": make_article_page("Floods", lead)})
    assert "Floods" in engine.find_urls("quokka", fold=False)


def test_labels_and_callouts_among_paragraphs_are_retained(engine):
    def make_content(name):
        first, second, tip = (make_paragraph(name + part) for part in "abc")
        return f"<p>{first}<h3>Examples</h3><div class=sidebar>{tip}</div><p>{second}</p>"

    engine.store_pages({name: make_article_page(name, make_content(name)) for name in NAMES})
    assert (
        f"\n\nExamples\n\n{make_paragraph('Floodsc')}\n\n" in read_document(engine, "Floods").text
    )


def test_link_list_text_matches_only_the_linked_article(engine):
    pages = {
        name: make_article_page(name).replace(
            "</body>", make_link_list("Yaks", name, "More") + "</body>"
        )
        for name in NAMES
    }
    engine.update_index(pages | {"0": make_article_page("Yaks")})
    assert engine.find_urls("yaks") == ["0"]


def test_content_selector_overrides_extraction(engine):
    html = f"<p>{make_paragraph(1)} Quokka.</p><footer><span class=x>Just this</span></footer>"
    engine.store_pages(
        {"http://www.site.test/docs/a": html, "b": html + " ", "docs/c": "<p>No match"}
    )
    selectors = {"https://Site.test/docs/": "footer .x"}
    texts = [
        read_document(engine, name, selectors=selectors).text
        for name in ("http://www.site.test/docs/a", "docs/c")
    ]
    assert texts == ["Just this", "No match"]
    engine.update_index()
    assert len(engine.find_urls("quokka", fold=False)) == 2
    run = engine.run_command("index", "-s", 'CONTENT_SELECTORS={"site.test/docs": ".x"}')
    assert "settings have changed" in run.stderr
    engine.update_index()
    assert engine.find_urls("quokka", fold=False) == ["b"]


@pytest.mark.parametrize("selectors", [{"site.test": "div["}, {"site.test": 1}, {"a b": "p"}])
def test_invalid_selector_error_names_the_setting(engine, selectors):
    engine.store_pages(ARTICLES)
    with pytest.raises(InvalidInputError, match="CONTENT_SELECTORS, for"):
        Corpus(engine.data_dir, selectors=selectors)
