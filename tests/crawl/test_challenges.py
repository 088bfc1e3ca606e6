"""CAPTCHA and block pages are never stored, and never replace a stored page."""

import secrets
import signal
import time
from urllib.parse import quote

from tests.project import wait_until
from tests.status.conftest import job  # noqa: F401
from tests.web import Response, generate_text, make_html, make_redirect

CLOCK_SPEED = 4
HEADER = '<header><a href="/">Home</a> <b>The Harbour Daily</b></header>'
FOOTER = "<footer>Copyright 2024 Harbour Daily. All rights reserved.</footer>"
# No marker is known for this language.
UNMARKED = "Liikaa pyyntöjä. Odota hetki ja yritä sitten uudelleen."


def make_page(text, *links, title="The Harbour Daily"):
    return f"<title>{title}</title>{HEADER}{make_html(*links, text=text)}{FOOTER}"


def make_challenge(text, status=200, *, has_id=True, **options):
    def handle_request(request):
        request_id = f" ID: 7{secrets.token_hex(8)}" if has_id else ""
        return Response(make_page(text + request_id, **options), status)

    return handle_request


def make_redirect_route(path):
    return lambda request: make_redirect(f"{path}?return={quote(request.path, safe='')}")


class NewsSite:
    """A site that serves ``challenge`` for each path that ``is_blocked`` accepts."""

    def __init__(self, web, challenge, story_count):
        self.paths = [f"/story/{number}" for number in range(1, story_count + 1)]
        self.pages = {path: make_page(generate_text(path)) for path in self.paths}
        self.pages["/"] = make_page("Today", *self.paths)
        self.challenge = challenge
        self.is_blocked = lambda path: False
        self.blocked_times = []
        self.server = web.start_site(default=self.handle_request)

    @property
    def block_duration(self):
        return self.blocked_times[-1] - self.blocked_times[0]

    def handle_request(self, request):
        if request.path not in self.pages:
            return make_page("请完成安全验证")
        if self.is_blocked(request.path):
            self.blocked_times.append(time.monotonic())
            return self.challenge(request)
        return self.pages[request.path]

    def block_requests(self, *, after, response_count, spares_front_page=False):
        """Block ``response_count`` requests, once ``after`` more have been served."""
        first_index = len(self.server.paths) + after

        def is_blocked(path):
            if spares_front_page and path == "/":
                return False
            return len(self.server.paths) > first_index and len(self.blocked_times) < response_count

        self.is_blocked = is_blocked

    def get_stored_pages(self, project):
        origin = self.server.url("")
        stored = project.read_pages().items()
        return {url.removeprefix(origin): doc.html for url, doc in stored if origin + "/" in url}


def get_servers(sites):
    return [site.server for site in sites]


def test_block_in_a_first_crawl_stores_no_challenge_and_loses_no_page(web, job):  # noqa: F811
    # Redis schedules hosts by its own clock.
    clock_speed = 1 if job.redis else CLOCK_SPEED
    job.project.accelerate_clock(clock_speed)
    challenges = [
        make_challenge("请完成安全验证", title="安全验证"),
        make_challenge("访问过于频繁", 403),
        make_challenge("访问过于频繁", 429),
        make_challenge("Checking your browser", 503),
        make_challenge(UNMARKED),
        make_challenge(UNMARKED, has_id=False),
        make_challenge(UNMARKED, 403, has_id=False),
        lambda request: "<script>document.cookie='k=1';location.reload()</script>",
        make_redirect_route("/captcha"),
        make_redirect_route("/odota"),
    ]
    sites = [NewsSite(web, challenge, 20) for challenge in challenges]
    for site in sites:
        site.block_requests(after=9, response_count=6)
    output = job.start_crawl(*get_servers(sites)).wait().output
    for index, site in enumerate(sites):
        assert site.get_stored_pages(job.project) == site.pages, index
        assert site.block_duration * clock_speed >= 1, index
    assert f"{sites[0].server.address} serves a CAPTCHA or block page" in output
    assert f"{sites[4].server.address} serves a CAPTCHA or block page" in output
    assert "Traceback" not in output


def test_block_that_ends_before_it_is_recognized_is_rolled_back(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    sites = [NewsSite(web, make_challenge(UNMARKED, has_id=False), 8) for _ in range(2)]
    sites[0].block_requests(after=3, response_count=3)
    sites[1].block_requests(after=3, response_count=4)
    project.crawl(*get_servers(sites))
    for site in sites:
        assert site.get_stored_pages(project) == site.pages


def test_stored_stories_stay_current_during_a_block(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    challenges = [
        make_challenge("访问过于频繁"),
        make_challenge("访问过于频繁", 403),
        make_challenge(UNMARKED),
        make_challenge(UNMARKED, 403),
        make_challenge(UNMARKED, has_id=False),
        make_redirect_route("/verify"),
    ]
    sites = [NewsSite(web, challenge, 5) for challenge in challenges]
    project.crawl(*get_servers(sites), JOBDIR=None)
    for site in sites:
        site.is_blocked = lambda path: path != "/"
    output = project.crawl(*get_servers(sites), RETRY_TIMES=0).output
    for index, site in enumerate(sites):
        assert site.get_stored_pages(project) == site.pages, index
        assert site.block_duration * CLOCK_SPEED >= 3, index
        assert f"{site.server.address} serves a CAPTCHA or block page" in output
        for path in site.paths:
            assert project.read_url_state(site.server.url(path)).startswith("error: challenge"), (
                index
            )
    assert "5 URLs, for challenge (the site served a CAPTCHA or block page)" in output

    for site in sites:
        site.is_blocked = lambda path: False
        site.pages["/story/2"] = make_page(generate_text("edited"))
    project.crawl(*get_servers(sites))
    for site in sites:
        assert site.get_stored_pages(project) == site.pages


def test_crawl_that_is_killed_during_a_block_resumes(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = NewsSite(web, make_challenge(UNMARKED), 20)
    site.block_requests(after=9, response_count=1000)
    run = project.start_crawl(site.server)
    wait_until(lambda: len(site.blocked_times) >= 7)
    run.process.send_signal(signal.SIGKILL)
    run.wait(None)
    status = project.start("status", JOBDIR="state").wait().output
    assert "it serves a CAPTCHA or block page" in status and "searchengine delay" in status
    assert site.get_stored_pages(project).items() <= site.pages.items()
    site.is_blocked = lambda path: False
    project.crawl()
    assert site.get_stored_pages(project) == site.pages


def test_pages_that_only_resemble_a_challenge_are_stored(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    placeholders = {f"/p/{number}": make_page("Coming soon") for number in range(10)}
    readings = {f"/s/{generate_text(n, 1)}": make_page(f"Temperature: {n}.5") for n in range(10)}
    footer = "This site is protected by reCAPTCHA. 请输入验证码"
    forms = {f"/f/{number}": make_page(generate_text(number) + footer) for number in range(10)}
    articles = {
        "/short": make_page(generate_text("short"), title="How a CAPTCHA works"),
        "/long": make_page("访问过于频繁 " + generate_text("long", 900), title="安全验证的历史"),
    }
    routes = [placeholders, readings, forms, articles]
    sites = [web.start_site({"/": make_page("Today", *pages), **pages}) for pages in routes]
    output = project.crawl(*sites).output
    stored = project.read_pages()
    for site, pages in zip(sites, routes, strict=True):
        assert {path: stored[site.url(path)].html for path in pages} == pages
        assert len(site.paths) <= 1 + len(pages) + 4
    assert "CAPTCHA" not in output


def test_consecutive_403s_back_the_host_off(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    paths = [f"/new/{number}" for number in range(5)]
    site = web.start_site(
        {"/": make_html(*paths, "/open"), "/open": make_html(text="open")}, Response("", 403)
    )
    project.crawl(site)
    backoff = site.get_request_times("/open")[0] - site.get_request_times("/new/4")[0]
    assert backoff * CLOCK_SPEED >= 1
    assert {project.read_url_state(site.url(path)) for path in paths} == {"error: HTTP 403"}
