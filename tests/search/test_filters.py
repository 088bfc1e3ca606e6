"""Query operators, sort order, facet counts, totals and the listing of duplicates."""

from datetime import UTC, datetime

import pytest

from searchengine.errors import InvalidInputError
from searchengine.extract.documents.formats import build_page_prefix
from tests.search.conftest import create_indexed_engine, make_page_write, make_prose, make_url

ENGLISH = "<p>The otter lives along the rivers of this country, where it hunts for fish at night."
TODAY = datetime.now(UTC).date().isoformat()
NEWS = "http://news.test/a"
SUBDOMAIN = "http://www.news.test/b"


def add_publication_date(day, html):
    return f"<meta property=article:published_time content={day}>{html}"


PAGES = {
    "old": add_publication_date("2019-05-04", f"<title>Otter diet</title>{ENGLISH}"),
    NEWS: add_publication_date(
        "2024-03-01", "<p>水獭 otter 是生活在河流和湖泊里的动物，它们喜欢吃鱼，也会游泳。"
    ),
    SUBDOMAIN: add_publication_date(
        "2024-02-29", "<p>水獺 otter 是生活在河流與湖泊裡的動物，牠們喜歡吃魚，也會游泳。"
    ),
    "new": add_publication_date(TODAY, f"<title>Rivers</title>{ENGLISH} Its diet is new."),
    "paper": f"{build_page_prefix('application/pdf')}{ENGLISH} On paper.",
}


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    return create_indexed_engine(tmp_path_factory, PAGES)


@pytest.mark.parametrize(
    "words",
    ["otter", "", "what does an otter eat at night by the river?", "otter " + "fish " * 200],
)
@pytest.mark.parametrize(
    ("operators", "expected"),
    [
        ("after:2024-03-01", {NEWS, "new"}),
        ("AFTER：2024年3月", {NEWS, "new"}),
        ("before:2024/3/1", {"old", SUBDOMAIN}),
        ("after:2020 before: 20240301", {SUBDOMAIN}),
        ("lang:zh", {NEWS, SUBDOMAIN}),
        ("lang:zh-TW", {SUBDOMAIN}),
        ("lang:zh_CN", {NEWS}),
        ("-lang:zh", {"old", "new", "paper"}),
        ("filetype:PDF", {"paper"}),
        ("filetype:pdf filetype:html lang:en", {"old", "new", "paper"}),
        ("intitle:diet", {"old"}),
        ('intitle:"otter diet"', {"old"}),
        ("-intitle:diet site:site.test", {"new", "paper"}),
        ("site:news.test -喜欢吃肉", {NEWS, SUBDOMAIN}),
        ("lang:en -paper", {"old", "new"}),
    ],
)
def test_operators_apply_to_any_query(shared_engine, words, operators, expected):
    for query in (f"{words} {operators}", f"{operators} {words}"):
        response = shared_engine.searcher.search(query, fold=False)
        assert {result.url for result in response.results} == {*map(make_url, expected)}
        assert shared_engine.searcher.search(response.query, fold=False).total == response.total


def test_operator_applies_after_an_open_quote_or_a_chinese_word(shared_engine):
    assert shared_engine.find_urls('"otter lives filetype:pdf') == ["paper"]
    assert shared_engine.find_urls("水獭lang:zh-tw") == [SUBDOMAIN]


@pytest.mark.parametrize(
    "operator", ["after:soon", "before:2024-13", "lang:klingonese", "filetype:x"]
)
def test_invalid_operator_value_matches_nothing_and_adds_a_note(shared_engine, operator):
    response = shared_engine.searcher.search(f"otter {operator}")
    assert not response.total and response.notes[0].startswith(operator.split(":")[0] + " needs")


def test_prose_with_a_colon_is_not_an_operator(shared_engine):
    assert not shared_engine.searcher.search("after: night otter").notes
    with pytest.raises(InvalidInputError, match="at most"):
        shared_engine.find_urls("lang:en " * 200)


def test_sort_by_date_and_date_range_options(shared_engine):
    assert shared_engine.find_urls("otter", sort="date", fold=False) == [
        "new",
        NEWS,
        SUBDOMAIN,
        "old",
        "paper",
    ]
    assert shared_engine.find_urls("otter", within="week") == ["new"]
    assert shared_engine.find_urls("otter", after="2024-01-01", before="2024-03-01") == [SUBDOMAIN]
    output = shared_engine.run_command("search", "otter", "--sort", "date", "--no-fold").stdout
    assert output.index(TODAY) < output.index("2019-05-04") < output.index("fetched")


def test_facet_counts_equal_the_result_counts_of_their_filters(shared_engine):
    facets = shared_engine.searcher.search("otter").facets
    assert {name: dict(counts) for name, counts in facets.items()} == {
        "site": {"site.test": 3, "news.test": 1, "www.news.test": 1},
        "lang": {"en": 3, "zh": 2},
        "filetype": {"html": 4, "pdf": 1},
    }
    for name, counts in facets.items():
        for value, count in counts:
            assert len(shared_engine.find_urls("otter", fold=False, **{name: value})) == count


def test_similar_lists_near_duplicates_and_aliases(engine):
    article = f"<title>Otters</title><p>otter {make_prose(1)}"
    engine.update_index(
        dict.fromkeys("abc", article) | {"copy": f"{article} mink", "z": f"otter {make_prose(2)}"}
    )
    first, second = engine.searcher.search("otter").results
    assert (first.similar_count, second.similar_count) == (3, 0)
    assert engine.searcher.search("mink").results[0].similar_count == 3
    cluster = engine.searcher.search("otter", similar=first.id).results
    assert sorted(url[-1] for result in cluster for url in (result.url, *result.aliases)) == [
        *"abcy"
    ]
    assert engine.run_command("search", "--similar", str(first.id)).stdout.count("http://") == 4


def test_estimated_total_is_the_same_on_each_page(engine):
    pages = {
        f"{n}": f"<title>p{n // 2}</title>otter {make_prose(n // 2, 40)} v{n}" for n in range(600)
    }
    engine.update_index(pages)
    responses = [engine.searcher.search("otter", page=page) for page in (1, 12, 25)]
    assert len({response.total for response in responses}) == 1 and not responses[0].is_exact
    last_page = engine.searcher.search("otter", page=30)
    assert (last_page.total, last_page.is_exact, last_page.page_count, len(last_page.results)) == (
        300,
        True,
        30,
        10,
    )
    assert engine.searcher.search("otter", fold=False).is_exact


def test_pages_of_one_day_are_ordered_by_fetch_time(engine):
    engine.update_index(
        [
            make_page_write(
                f"{fetch_time}",
                add_publication_date("2024-03-01", f"otter {fetch_time}"),
                fetched_at=fetch_time,
            )
            for fetch_time in (5, 9, 7)
        ]
    )
    assert engine.find_urls("otter", sort="date") == ["9", "7", "5"]
