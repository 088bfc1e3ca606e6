"""On random sites that change between visits, the corpus converges to their public content."""

import random
import re
import secrets
import time

import pytest

from tests.crawl.test_challenges import UNMARKED, make_challenge, make_page
from tests.web import Response, generate_text, make_redirect

MARKED = "访问过于频繁"
RESTRICTIONS = [Response("", 401), Response("<h1>Forbidden</h1>", 403), make_redirect("/login")]
DISTURBANCES = [
    make_challenge(MARKED),
    make_challenge(MARKED, 403),
    make_challenge(MARKED, 429),
    make_challenge(UNMARKED),
    make_challenge(UNMARKED, has_id=False),
    lambda request: make_redirect("/captcha"),
    lambda request: Response("", 503),
    lambda request: Response("", 404),
    lambda request: Response("", 401),
    lambda request: "<p>We will be back soon</p>",
]
VOLATILE_PIXEL = re.compile(r"/t\.gif\?\w+")


class RandomSite:
    """A site of stories with numbers in their text and sidebar, in one or two editions."""

    def __init__(self, web, seed):
        self.rng = rng = random.Random(seed)
        self.queries = rng.choice([[""], ["?view=v1", "?view=v2"]])
        self.has_pixel = rng.random() < 0.5
        numbers = range(rng.randint(5, 12))
        self.views = dict.fromkeys(numbers, 1000)
        self.prices = dict.fromkeys(numbers, 25)
        self.has_editions = set(rng.sample(numbers, 2))
        self.restrictions = {}
        self.disturbance = None
        self.disturbed_requests = range(0)
        self.public_pages = self.render_public_pages()
        self.server = web.start_site(default=self.handle_request)

    def apply_changes(self, *, is_disturbed):
        rng = self.rng
        for number in self.views:
            event = rng.randrange(12)
            if event == 0:
                self.views[number] += rng.choice([1, 24_999_000])
            elif event == 1:
                self.prices[number] += 1
            elif event == 2:
                self.has_editions ^= {number}
            elif event == 3:
                self.restrictions[number] = rng.choice(RESTRICTIONS)
            elif event < 8:
                self.restrictions.pop(number, None)
        self.public_pages = self.render_public_pages()
        if is_disturbed:
            self.disturbance = rng.choice(DISTURBANCES)
            first = len(self.server.paths) + rng.randrange(1, len(self.views))
            self.disturbed_requests = range(first, first + rng.randint(1, 5))

    def render_story(self, number, query):
        edition = generate_text((number, query), 10) if number in self.has_editions else ""
        links = "".join(f'<a href="/story/{other}{query}">Next</a>' for other in (0, 1))
        return (
            f"<title>{generate_text(number, 3)}</title><nav>{links}</nav><main><article>"
            f"<p>{generate_text(number)} {edition}</p>"
            f"<p>It has passed {self.views[number]:,} views.</p>"
            f"</article></main><aside>Tickets online: {self.prices[number]} EUR</aside>"
        ) + '<img src="/t.gif?0">' * self.has_pixel

    def render_public_pages(self):
        stories = {
            f"/story/{number}{query}": (number, query)
            for query in self.queries
            for number in self.views
        }
        public_stories = {
            path: self.render_story(number, query)
            for path, (number, query) in stories.items()
            if number not in self.restrictions
        }
        return {"/": make_page("Today", *stories), **public_stories}

    def handle_request(self, request):
        if len(self.server.paths) in self.disturbed_requests:
            return self.disturbance(request)
        if html := self.public_pages.get(request.path):
            return VOLATILE_PIXEL.sub(f"/t.gif?{secrets.randbits(40)}", html)
        story = re.match(r"/story/(\d+)", request.path)
        return self.restrictions[int(story[1])] if story else Response("", 404)

    def get_stored_pages(self, documents):
        origin = self.server.url("")
        return {
            url.removeprefix(origin): VOLATILE_PIXEL.sub("/t.gif?0", document.html)
            for url, document in documents.items()
            if url.startswith(origin + "/")
        }


def list_diverging_seeds(project, sites):
    documents = project.read_pages()
    assert not [url for url, document in documents.items() if MARKED in document.html]
    return [
        seed
        for seed, site in sites.items()
        if site.get_stored_pages(documents) != site.public_pages
    ]


def test_recrawls_converge_to_the_public_content(web, project):
    project.accelerate_clock(4)
    sites = {seed: RandomSite(web, seed) for seed in range(24)}
    servers = [site.server for site in sites.values()]
    for _ in range(3):
        for site in sites.values():
            site.apply_changes(is_disturbed=True)
        project.crawl(*servers, JOBDIR=None)
        list_diverging_seeds(project, sites)
    for site in sites.values():
        site.disturbed_requests = range(0)
    # A sidebar value that was edited before each visit is stored once a visit repeats it.
    for _ in range(2):
        project.crawl(*servers, JOBDIR=None)
    assert list_diverging_seeds(project, sites) == []


@pytest.mark.long
def test_continuous_crawl_converges_to_the_public_content(web, project):
    sites = {seed: RandomSite(web, seed) for seed in range(100, 108)}
    servers = [site.server for site in sites.values()]
    run = project.start_crawl(*servers, continuous=1, REVISIT_MIN_SECONDS=0.1)

    def wait_for_convergence():
        deadline = time.monotonic() + 100
        while not project.read_records() or list_diverging_seeds(project, sites):
            assert time.monotonic() < deadline, list_diverging_seeds(project, sites)
            time.sleep(0.3)

    wait_for_convergence()
    for _ in range(3):
        for site in sites.values():
            site.apply_changes(is_disturbed=True)
        time.sleep(1)
    wait_for_convergence()
    assert "Traceback" not in run.output
