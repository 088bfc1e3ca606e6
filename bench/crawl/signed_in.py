"""Crawl a private DokuWiki as its administrator, once with each sign-in method.

A method passes if the crawl stores every article, leaves the session valid, writes no secret to
disk, and changes no page, revision, lock, subscription, user or setting of the wiki.
"""

import argparse
import hashlib
import sys
from contextlib import ExitStack
from http.cookiejar import MozillaCookieJar
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import HTTPCookieProcessor, OpenerDirector, ProxyHandler, build_opener

from bench.harness import nginx, webs
from bench.harness.crawlers import build_searchengine_command, format_settings
from bench.harness.installs import generate_articles, set_up_dokuwiki
from bench.harness.process import measure_command
from bench.harness.table import Table
from searchengine.store import Corpus

_SPIDER_TEMPLATE = """
from searchengine.spiders.portal import PortalSpider

class WikiSpider(PortalSpider):
    name = "wiki"

    async def sign_in(self):
        await self.submit_login({url!r}, {{"u": "admin", "p": {password!r}}})
"""
# The wiki's files that a crawl must not change.
_STATE_GLOBS = ("data/pages/*", "data/attic/*", "data/locks/*.lock", "data/meta/*.mlist", "*.php")


def make_wiki_private(directory: Path, password: str) -> None:
    """Restrict the wiki in ``directory`` to one user, ``admin``, who has ``password``."""
    with (directory / "local.php").open("a") as file:
        file.write("$conf['useacl'] = 1; $conf['superuser'] = 'admin'; $conf['subscribers'] = 1;")
    (directory / "acl.auth.php").write_text("* @ALL 0\n* @user 16\n")
    digest = hashlib.md5(password.encode()).hexdigest()
    user_line = f"admin:{digest}:Admin:admin@example.com:admin,user\n"
    (directory / "users.auth.php").write_text(user_line)


def read_wiki_state(directory: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for glob in _STATE_GLOBS for path in directory.glob(glob)}


def is_signed_in(opener: OpenerDirector, url: str, **form: str) -> bool:
    """Request ``url``, posting ``form`` if given, and return whether the page has a logout link."""
    try:
        with opener.open(url, urlencode(form).encode() or None) as response:
            return b"do=logout" in response.read()
    except HTTPError:
        return False


def build_method_arguments(
    directory: Path, url: str, password: str, cookies_file: str
) -> dict[str, list[str]]:
    """Return the crawl's subcommand and options for each way of signing in to the wiki at ``url``.

    The spider that submits the login form is written to ``directory``.
    """
    spider_path = directory / "wiki.py"
    spider_path.write_text(_SPIDER_TEMPLATE.format(url=url + "?do=login", password=password))
    cookie_crawl = ["crawl", "portal", *format_settings(COOKIES_FILE=cookies_file)]
    own_hosts = format_settings(OWN_HOSTS=urlsplit(url).hostname)
    basic_auth = format_settings(
        HTTPAUTH_USER="admin", HTTPAUTH_PASS=password, HTTPAUTH_DOMAIN=urlsplit(url).netloc
    )
    return {
        "COOKIES_FILE": cookie_crawl,
        "COOKIES_FILE, ignoring nofollow": cookie_crawl + own_hosts,
        "COOKIES_FILE, with RENDER=auto": cookie_crawl + format_settings(RENDER="auto"),
        "Login form": ["runspider", str(spider_path)],
        "HTTP authentication": ["crawl", "portal", *basic_auth],
    }


def contains_secret(directory: Path, secrets: list[str]) -> bool:
    """Return whether any file under ``directory`` contains one of ``secrets``."""
    contents = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    return any(secret.encode() in contents for secret in secrets)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench signed_in", description=__doc__)
    parser.add_argument("--articles", type=int, default=200)
    articles = generate_articles(parser.parse_args(argv).articles, 0)
    password = token_hex()
    print(__doc__)
    headings = ("Exit", "Requests", "Articles", "Wiki changed", "Session valid", "Secret leaked")
    table = Table("Sign-in method", *headings, label_width=36)
    is_success = True
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="bench-site-")))
        origin = f"http://{webs.get_address(0)}:{nginx.find_free_port()}"
        url = origin + "/doku.php"
        wiki = set_up_dokuwiki(stack, directory, origin, articles)
        make_wiki_private(directory, password)
        web = webs.WebSpec("DokuWiki")
        site = stack.enter_context(
            nginx.serve_files(directory, [origin + "/"], directory, web, locations=wiki.locations)
        )
        jar = MozillaCookieJar(directory / "cookies.txt")
        opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(jar))
        assert not is_signed_in(opener, url)
        assert is_signed_in(opener, url, do="login", u="admin", p=password)
        jar.save(ignore_discard=True)
        secrets = [password, *(cookie.value for cookie in jar if len(cookie.value) > 8)]
        methods = build_method_arguments(directory, url, password, jar.filename)
        for index, (method, arguments) in enumerate(methods.items()):
            output_directory = directory / f"crawl-{index}"
            output_directory.mkdir()
            initial_state = read_wiki_state(directory)
            site.clear_log()
            command = build_searchengine_command(site, output_directory, arguments)
            exit_code = measure_command(command, output_directory / "output").exit_code
            with Corpus(output_directory / "data") as corpus:
                stored_count = sum(bool(corpus.get(origin + path)) for path in wiki.article_paths)
            has_changed = read_wiki_state(directory) != initial_state
            is_session_valid = is_signed_in(opener, url)
            has_leaked = contains_secret(output_directory, secrets)
            is_success &= exit_code == 0 and stored_count == len(articles)
            is_success &= is_session_valid and not has_changed and not has_leaked
            table.print_row(
                method,
                exit_code,
                len(site.read_access_log()),
                stored_count,
                *("yes" if flag else "no" for flag in (has_changed, is_session_valid, has_leaked)),
            )
    return int(not is_success)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
