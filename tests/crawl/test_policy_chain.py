"""Each policy can be removed from the chain alone, and a new one can be added to it."""

import re
import secrets
from collections import Counter

import pytest

from searchengine.crawl import session
from searchengine.crawl.policies.chain import Policy
from tests.project import ROOT
from tests.web import (
    Response,
    generate_text,
    make_html,
    make_redirect,
    serve_in_sequence,
    serve_leaf_page,
)

POLICY_NAMES = sorted(
    name
    for name, value in vars(session).items()
    if name.endswith("Policy") and value is not Policy and issubclass(value, Policy)
)
ARTICLE_PATHS = [f"/article/{number}" for number in range(6)]
GATED_PATHS = ["/a", "/b", "/c"]
BLOCKED_PATHS = [f"/item/{number}" for number in range(4)]


def replace_policies(expression):
    """Return a preamble after which the chain is ``expression``, in terms of ``policies``."""
    return f"""
from searchengine.crawl.session import CrawlSession

def create_policies(self, create_defaults=CrawlSession.create_policies):
    policies = create_defaults(self)
    return {expression}

CrawlSession.create_policies = create_policies
"""


def start_article_site(web):
    """It has a flaky page, soft 404s and a URL that only a script names."""
    missing_paths = ["/missing/1", "/missing/2"]
    script = '<script>window.state = [{"url": "/from/script.html"}]</script>'
    routes = {path: make_html(text=generate_text(path, 200)) for path in ARTICLE_PATHS}
    routes["/"] = make_html(*ARTICLE_PATHS, "/flaky", *missing_paths) + script
    routes["/flaky"] = serve_in_sequence(Response(status=503), serve_leaf_page)
    routes["/from/script.html"] = make_html(text=generate_text("script", 200))
    for path in missing_paths:
        routes[path] = "<title>404 Not Found</title><p>There is no such page.</p>"
    return web.start_site(routes)


def start_checkpoint_site(web):
    def serve_gated_page(request):
        if "passed=1" not in request.headers.get("Cookie", ""):
            return make_redirect("/check")
        return make_html(text=generate_text(request.path, 200))

    routes = dict.fromkeys(GATED_PATHS, serve_gated_page)
    routes["/"] = make_html(*GATED_PATHS)
    routes["/check"] = make_redirect("/", Set_Cookie="passed=1")
    return web.start_site(routes)


def start_challenge_site(web):
    """Its block page has no known marker, so the first ones are stored before it is recognized."""

    def serve_block_page(request):
        return f"<title>Wait</title><p>Please come back later. Id: {secrets.token_hex(12)}</p>"

    routes = dict.fromkeys(BLOCKED_PATHS, serve_block_page)
    routes["/"] = make_html(*BLOCKED_PATHS, text=generate_text("front page", 200))
    return web.start_site(routes)


@pytest.mark.parametrize("removed_name", [None, *POLICY_NAMES])
def test_crawl_finishes_without_each_policy(web, project, removed_name):
    project.accelerate_clock(5)
    project.preamble += replace_policies(
        f"[policy for policy in policies if type(policy).__name__ != {removed_name!r}]"
    )
    article_site = start_article_site(web)
    checkpoint_site = start_checkpoint_site(web)
    challenge_site = start_challenge_site(web)
    project.crawl(article_site, checkpoint_site, challenge_site, RETRY_TIMES=1)
    counters = Counter(project.read_counters())
    assert not counters["waiting"] and not counters["running"]
    assert {*map(article_site.url, ARTICLE_PATHS)} <= project.read_pages().keys()

    del article_site.routes[ARTICLE_PATHS[-1]]
    flaky_request_count = article_site.paths.count("/flaky")
    project.crawl(article_site, JOBDIR="recrawl", RETRY_TIMES=1)

    pages = project.read_pages()
    has_effect = {
        "ChallengePolicy": counters["error/challenge"] > 0,
        "CheckpointPolicy": all(checkpoint_site.url(path) in pages for path in GATED_PATHS),
        "FailurePolicy": flaky_request_count == 2,
        "RemovalConfirmationPolicy": article_site.url(ARTICLE_PATHS[-1]) not in pages,
        "RollbackPolicy": not any(challenge_site.url(path) in pages for path in BLOCKED_PATHS),
        "SpeculationPolicy": article_site.url("/from/script.html") in pages,
        "TrapPolicy": counters["refused/soft_404"] > 0,
    }
    assert sorted(has_effect) == POLICY_NAMES
    expected_names = {removed_name} - {None}
    if removed_name == "ChallengePolicy":
        expected_names.add("RollbackPolicy")  # Nothing asks it for a rollback.
    assert {name for name in POLICY_NAMES if not has_effect[name]} == expected_names


def test_documented_policy_takes_effect(web, project):
    architecture = (ROOT / "docs/architecture.md").read_text()
    example = re.search(r"### Adding a policy.*?```python\n(.*?)```", architecture, re.DOTALL)[1]
    project.preamble += example + replace_policies(
        "[LargePagePolicy(self.worker.hosts), *policies]"
    )
    large_page = make_html("/small", text="word " * 300_000)
    site = web.start_site({"/": large_page, "/small": make_html("/last")}, serve_leaf_page)
    project.crawl(site)
    assert site.paths == ["/", "/small", "/last"]
    assert site.get_request_times("/small")[0] - site.get_request_times("/")[0] >= 2
