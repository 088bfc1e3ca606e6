"""Which differences between two fetches of a page count as a change."""

import time

import pytest

from searchengine.store import Corpus, volatility
from searchengine.store.delta import get_latest_cursor
from tests.extract.pages import make_paragraph
from tests.store.corpora import build_write, write_pages
from tests.web import make_html

# The outcomes of six fetches of a page with one volatile position.
LEARNED_OUTCOMES = ["stored"] * 3 + ["unchanged"] * 3


def write_versions(directory, values, *, head="", main="", aside="", footer=""):
    """Write a version for each of `values`, which replaces every `@`, and return the outcomes."""
    html = (
        f"<head>{head}</head><main><p>{make_paragraph(1)}</p>{main}</main>"
        f"<aside>{aside}</aside><footer>{footer}</footer>"
    )
    writes = [build_write(1, html.replace("@", str(value))) for value in values]
    return [
        write_pages(directory, write, job=f"job {n}")[0].outcome for n, write in enumerate(writes)
    ]


@pytest.mark.parametrize(
    "fragments",
    [
        {"head": "<!-- built in 0.@ s -->"},
        {"head": "<meta name=csrf-token content=abc@><script nonce=@>var n = @</script>"},
        {"head": "<link rel=stylesheet href='a.css?v=@'>", "main": "<div id=box@ data-n=@></div>"},
        {"main": "<form><input type=hidden name=t value=@></form>"},
    ],
)
def test_markup_that_is_not_content_is_no_change(tmp_path, fragments):
    assert write_versions(tmp_path, (11, 12, 13), **fragments) == [
        "stored",
        "unchanged",
        "unchanged",
    ]
    with Corpus(tmp_path) as corpus:
        (page,) = corpus.iter_pages()
        assert (corpus.get_last_id(), page.change_count, page.job) == (1, 0, "job 2")
        assert [*get_latest_cursor(corpus).values()] == [1]


@pytest.mark.parametrize(
    "fragments",
    [
        {"main": "<img src='/t.gif?1799541234.5678@'>"},
        {"main": "<img src='task.php?id=start&17000000@'>"},
        {"main": "<img src=//cdn@.test/a.png>"},
        {"main": "<a href='/login?sectok=abcdef@'>Log in</a>"},
        {"head": '<script type=application/ld+json>{"a": "2024-01-01T00:00:@"}</script>'},
        {"head": "<meta name=request-id content=a@f>"},
        {"footer": "<img src=/pixel/@.gif>"},
        {"footer": "Processed in 0.0@ second(s), @ queries"},
        {"footer": "Page generated at 2024-01-01 10:00:@"},
        {"footer": "Sie sind Besucher Nummer @"},
        {"footer": "您是第@位访客"},
    ],
)
def test_position_is_ignored_only_after_it_changed_on_consecutive_fetches(tmp_path, fragments):
    assert write_versions(tmp_path, range(11, 17), **fragments) == LEARNED_OUTCOMES


@pytest.mark.parametrize(
    "fragments",
    [
        {"head": "<title>Day @</title>"},
        {"head": "<meta name=robots content=max-snippet:@>"},
        {"main": "<p>The video has now passed @,000 views."},
        {"main": "<p>Hits: @"},
        {"main": "<p>来源：湿地网 阅读：1@"},
        {"main": "<p>$@.99"},
        {"main": "<table><tr><td>Ann<td>@</table>"},
        {"main": "<p>The report was generated at 10:@, after the vote."},
        {"main": "<img src=comic@.png>"},
        {"main": "<a href=/release/@.zip>Download</a>"},
        {"footer": "<span data-nosnippet>@</span>"},
    ],
)
def test_main_content_is_a_change_on_every_fetch(tmp_path, fragments):
    assert write_versions(tmp_path, range(11, 17), **fragments) == ["stored"] * 6


@pytest.mark.parametrize(
    "fragments",
    [
        {"aside": "Deadline: @ March 2027, 17:00 GMT"},
        {"aside": "Tickets online: @ EUR"},
        {"aside": "Each tour takes at most @ visitors"},
        {"aside": "<a href='story.php?sid=1002@'>Top story</a>"},
        {"head": "<meta name=description content=@>"},
        {"head": "<meta property=og:image content=/@.png>"},
        {"head": "<link rel=canonical href=/@>"},
        {"head": '<script type=application/ld+json>{"price": @}</script>'},
        {"main": "<a href='/item?id=17000000@'>item</a>"},
        {"main": "<select><option>Size @</select>"},
        {"footer": "Delivery costs $@"},
        {"footer": "Open until 17:@"},
    ],
)
def test_occasional_edit_outside_the_main_text_is_a_change(tmp_path, fragments):
    results = write_versions(tmp_path, (11, 12, 12, 13, 14, 14, 15), **fragments)
    assert results == ["stored", "stored", "unchanged", "stored", "stored", "unchanged", "stored"]


def test_repeated_value_is_stored_and_ends_the_volatility(tmp_path):
    results = write_versions(tmp_path, (11, 12, 13, 14, 15, 16, 16, 17), aside="Price: @ EUR")
    assert results == [*LEARNED_OUTCOMES, "stored", "stored"]


@pytest.mark.parametrize("last_value", ["closed", "17 or 18", "17<p>New", "17<a href=/a></a>"])
def test_change_of_shape_is_stored(tmp_path, last_value):
    results = write_versions(tmp_path, (*range(11, 17), last_value), aside="Seats left: @")
    assert results == [*LEARNED_OUTCOMES, "stored"]


@pytest.mark.parametrize(
    "aside",
    [
        "Visitor {} can buy tickets for {} EUR",
        "<a href='story.php?t={}&sid={}'>Top story</a>",
        '<script type=application/ld+json>{{"time": {}, "price": {}}}</script>',
    ],
)
def test_volatile_value_does_not_hide_an_edit_beside_it(tmp_path, aside):
    values = [aside.format(100 + n, 25 if n < 6 else 30) for n in range(8)]
    assert write_versions(tmp_path, values, aside="@") == [*LEARNED_OUTCOMES, "stored", "unchanged"]


def test_rotating_sentence_is_learned_and_does_not_hide_an_edit_beside_it(tmp_path):
    tips = [
        "Walk",
        "Take a bus",
        "Go by bike or on foot",
        "Row there",
        "Fly",
        "Ask us the way",
        "Run",
    ]
    values = [f"Tip: {tip}. Entry: {25 if n < 6 else 30} EUR" for n, tip in enumerate(tips)]
    assert write_versions(tmp_path, values, aside="@") == [*LEARNED_OUTCOMES, "stored"]


def test_daily_timestamp_with_a_weekday_is_learned(tmp_path):
    days = (time.gmtime(1_799_541_234 + 86_407 * n) for n in range(6))
    values = [time.strftime("%a, %d %b %Y %H:%M:%S GMT", day) for day in days]
    assert write_versions(tmp_path, values, footer="@") == LEARNED_OUTCOMES


def test_footer_of_a_page_without_prose_is_not_main_text(tmp_path):
    html = "<a href=/log>log</a><div class=footer>This page was generated by the server at 10:{}."
    results = [
        write_pages(tmp_path, build_write(1, html.format(n)), job=str(n))[0] for n in range(11, 17)
    ]
    assert [result.outcome for result in results] == LEARNED_OUTCOMES


def test_first_visit_compares_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(volatility, "PageContent", None)
    assert [result.outcome for result in write_pages(tmp_path, build_write(1), build_write(2))] == [
        "stored"
    ] * 2


def test_recrawls_of_an_untouched_site_stop_adding_records(web, project):
    def serve_wiki(request):
        noise = f"<img src='/t.gif?{time.time():.6f}'><!-- {time.time_ns()} -->"
        return make_html("/a", "/b", text=request.path) + noise

    site = web.start_site(default=serve_wiki)
    runs = [project.crawl(site, JOBDIR=f"job{n}") for n in range(4)]
    assert len(project.read_records()) == 9
    assert "3 unchanged" in runs[-1].output
