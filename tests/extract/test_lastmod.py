"""Sitemap modification times and alternate links."""

from datetime import UTC, datetime

import pytest

from searchengine.crawl.change_detector import LastmodTracker, parse_lastmod, select_due_pages
from searchengine.extract import sitemaps
from searchengine.extract.sitemaps import parse_sitemap

HOUR = 3600
NOON = datetime(2027, 3, 5, 12, tzinfo=UTC).timestamp()


class SitemapPoller:
    """Reads a sitemap at given times, and visits the due pages one second later."""

    def __init__(self, lastmods, start):
        self.lastmods = lastmods
        self.tracker = LastmodTracker()
        self.tracker.record_lastmods(lastmods, 0, start)
        self.previous_read_at = start
        self.checked_at = dict.fromkeys(lastmods, start + 1)

    def poll_sitemap(self, now):
        due = select_due_pages(
            self.tracker.record_lastmods(self.lastmods, self.previous_read_at, now),
            self.checked_at,
            entry_count=len(self.lastmods),
            previous_read_at=self.previous_read_at,
            now=now,
        )
        self.previous_read_at = now
        self.checked_at |= dict.fromkeys(due.changed + due.rechecks, now + 1)
        return due.changed + due.rechecks

    def get_due_times(self, start, end):
        return [now for now in range(int(start), int(end), 60) if self.poll_sitemap(now)]


@pytest.mark.parametrize(
    "lastmod",
    [
        "2027-03-05T12:00:30Z",
        "<![CDATA[2027-03-05T20:00:30+08:00]]>",
        "\n  <![CDATA[ 2027-03-05 20:00:30 +0800 ]]>\n",
        "2027-03-05T20:00:30&#43;08:00",
        "2027-03-05t12:00:30.123z",
        "2027-03-05T12:00Z",
        "2027-03-05 12:00:30 UTC",
        "Fri, 05 Mar 2027 12:00:30 GMT",
        "2027-03-05 20:00:30",  # Beijing
        "2027-03-05T20:00:30Z",  # Beijing, mislabelled
        "2027/3/5 4:00:30",  # Los Angeles
        "2027-03-05",
        "2027-03-06",  # Auckland
        "2027-03-05+08:00",
        "2027-03-05T00:00:00+00:00",
        "20270305",
        "2027-03",
    ],
)
def test_edit_makes_page_due_at_next_read_and_a_bounded_number_of_times(lastmod):
    poller = SitemapPoller({"http://h/a": "2020-01-01", "http://h/b": "2020-01-01"}, NOON + 10)
    xml = f"<urlset><url><loc>/a</loc><lastmod>{lastmod}</lastmod></url></urlset>"
    poller.lastmods |= parse_sitemap(xml.encode(), "http://h/").lastmods
    assert poller.poll_sitemap(NOON + 120) == ["http://h/a"]
    later_visits = poller.get_due_times(NOON + 180, NOON + 72 * HOUR)
    assert len(later_visits) <= (1 if parse_lastmod(poller.lastmods["http://h/a"]).has_time else 9)


def test_unchanged_date_is_rechecked_with_backoff_until_the_day_has_ended_everywhere():
    poller = SitemapPoller({"http://h/a": "2027-03-05"}, NOON)
    due_times = poller.get_due_times(NOON + 60, NOON + 96 * HOUR)
    assert due_times[0] == NOON + 60
    assert due_times[-1] == NOON + 24 * HOUR
    assert len(due_times) <= 8


@pytest.mark.parametrize("lastmod", ["2027-03-05", "2027-03-05 20:00:30", "2027-03-05T12:00:30Z"])
def test_timestamp_on_every_entry_is_ignored(lastmod):
    urls = [f"http://h/{number}" for number in range(30)]
    poller = SitemapPoller(dict.fromkeys(urls, "2020-01-01"), NOON)
    poller.lastmods |= dict.fromkeys(urls, lastmod)
    assert not poller.get_due_times(NOON + 60, NOON + HOUR)


@pytest.mark.parametrize(
    "lastmod",
    ["soon", "0000-00-00", "2027-13-45", "9999-12-31", "2099-01-01T10:00:00Z", "2027-03-01"],
)
def test_invalid_future_or_old_value_makes_nothing_due(lastmod):
    poller = SitemapPoller({"http://h/a": "2020-01-01"}, NOON)
    poller.lastmods["http://h/a"] = lastmod
    assert not poller.get_due_times(NOON + 60, NOON + HOUR)


def create_alternate(path):
    return f'<xhtml:link rel="alternate" hreflang="x" href="http://h{path}"/>'


def test_alternates_are_listed_once_after_the_entries():
    links = create_alternate("/de") + create_alternate("/en")
    xml = f"""<urlset>
        <url>{links}<loc>/en</loc><lastmod>2027-03-05</lastmod></url>
        <url><loc>/b</loc>{create_alternate("/fr?a=1&amp;b=2")}{links}
            <xhtml:link rel="stylesheet" href="/style"/></url>
    </urlset>"""
    sitemap = parse_sitemap(xml.encode(), "http://h/")
    assert sitemap.pages == ["http://h/en", "http://h/b", "http://h/de", "http://h/fr?a=1&b=2"]
    assert sitemap.lastmods == {"http://h/en": "2027-03-05"}


def test_alternates_do_not_count_against_the_entry_limit(monkeypatch):
    monkeypatch.setattr(sitemaps, "MAX_URLS", 100)
    alternates = "".join(create_alternate(f"/{number}") for number in range(sitemaps.MAX_URLS + 5))
    xml = f"<urlset><url>{alternates}<loc>/a</loc></url><url><loc>/b</loc></url></urlset>"
    sitemap = parse_sitemap(xml.encode(), "http://h/")
    assert sitemap.pages[:2] == ["http://h/a", "http://h/b"]
    assert sitemap.is_truncated
