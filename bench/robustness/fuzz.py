"""Fuzz the parsers, guided by coverage: python -m bench fuzz [LIBFUZZER_OPTION ...]

A parser may reject an input with ``UserError`` or ``FetchError``. Any other exception, or 5 s spent
on one input, ends the run. An input's first byte selects the target that gets the other bytes.
"""

import gzip
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["searchengine"]):
    from searchengine.errors import UserError
    from searchengine.extract.changes import PageContent
    from searchengine.extract.page import ParseOptions, build_parsed_page
    from searchengine.extract.scan import scan_page
    from searchengine.extract.sitemaps import parse_sitemap
    from searchengine.extract.template import SiteTemplate
    from searchengine.extract.text import PageText
    from searchengine.fetch import robots
    from searchengine.fetch.cookies import format_cookie_header, select_cookies
    from searchengine.fetch.decompression import decompress_body
    from searchengine.fetch.redirects import RedirectChain, resolve_location
    from searchengine.reasons import FetchError
    from searchengine.store import records
    from searchengine.urls import seeds
    from searchengine.urls.normalization import get_domain, get_host, get_port, normalize_url
    from searchengine.urls.rules import LinkRules
    from searchengine.urls.traps import compute_url_pattern

_BASE_URL = "http://h/a/2024/01?q"


def _fuzz_records(data, directory):
    index_bytes, _, raw_bytes = data.partition(b"|")
    (directory / records.INDEX_NAME).write_bytes(index_bytes)
    records.get_raw_path(directory, 0).write_bytes(raw_bytes)
    list(records.read_records(directory, 0, records.Position(0, 0)))


def _fuzz_seeds(data, directory):
    (directory / "seeds").write_bytes(data)
    with suppress(UserError):
        _check_urls(seeds.read_seed_file(directory / "seeds"))
    parsed_seeds = seeds.parse_seed_argument(data.decode(errors="surrogateescape"))
    if isinstance(parsed_seeds, list):
        _check_urls(parsed_seeds)


def _fuzz_sitemap(data, _directory):
    _check_urls(parse_sitemap(data, _BASE_URL).pages)


def _fuzz_page(data, _directory):
    body = data.decode(errors="replace").encode()
    sample = PageText(body, _BASE_URL).build_template_sample()
    template = SiteTemplate.from_samples(
        sample._replace(identity_key=key, subject_key=key, main_keys=sample.main_keys[::2])
        for key in (1, 2, 3)
    )
    page_text = PageText(body, _BASE_URL, template)
    _ = page_text.searchable_text
    page_text.extract_highlighted_texts()
    PageText(body, _BASE_URL, template).build_article()
    content = PageContent(body)
    for position in content.find_differences(PageContent(body.replace(b"1", b"2"))) or ():
        content.is_main_content(position)
    markup = scan_page(data, _BASE_URL, "gb18030", True)
    page = build_parsed_page(markup, "gb18030", ParseOptions(), [data.decode("latin-1")])
    _check_urls(page.links)


def _fuzz_redirect(data, _directory):
    chain = RedirectChain()
    chain.update_cookies(_BASE_URL, [data])
    format_cookie_header(select_cookies(chain.cookies, _BASE_URL, 0))
    _check_urls([normalize_url(resolve_location(data, _BASE_URL))])


def _fuzz_robots_txt(data, _directory):
    robots.parse_robots_txt(data, "searchengine")[0].is_allowed(_BASE_URL)


def _fuzz_decompression(data, _directory):
    if data:
        for encoding in ("gzip", "deflate"):
            assert len(decompress_body(data, encoding, 999)) <= 1000


def _check_urls(urls):
    """Assert that each of ``urls`` that the link rules accept is normalized and can be used."""
    for url in urls:
        if LinkRules().check_url(url, is_explicit=True) is None:
            assert normalize_url(url) == url
            assert url.partition("//")[2].startswith(get_host(url))
            LinkRules().check_url(url)
            get_domain(get_host(url))
            get_port(url)
            compute_url_pattern(url)
            records.encode_index_line(1, url)


# Each fuzz target, with its input in the initial corpus.
_SAMPLE_INPUTS = {
    _fuzz_records: b"1\thttp://h/\n2\thttp://h/b\n|1\t1\ta\n\x0c\r\t2\t0\t\n\x0c\r\t",
    _fuzz_seeds: b'rank,domain\n1,"a.com"\n# x\nhttp://u:p@b.cn:81/a,b?c\n[::1]',
    _fuzz_sitemap: (
        b'<!DOCTYPE x [<!ENTITY e "a">]><urlset><url><loc>/a&e;</loc></url><item><link>'
        b'//h/</link></item><entry><link href="b"/></entry></urlset>'
    ),
    _fuzz_page: (
        b'<base href="//g/"><meta name=robots content=none><a rel=x href="../\xd6\xd0;jsessionid'
        b'=1?utm_a=\xd6\xd0#f">t</a><meta http-equiv=refresh content="0;url=http://[::1]:8/">'
        b'<title>a - b</title><script type="application/ld+json">{"@type":"Article","author":[{}]}'
        b"</script><h1>a</h1><p>By A B 1/2/2020<br>"
        b"<table><tr><td rowspan=2><b>1 views</b><td><pre>x"
    ),
    _fuzz_redirect: b"//a.h/b=\xd6\xd0; Domain=h",
    _fuzz_robots_txt: (
        b"User-agent: *\nDisallow: /*a%2f$\nAllow: /\xd0\xc2\nCrawl-delay: 1e3\nSitemap: /s"
    ),
    _fuzz_decompression: gzip.compress(b"a" * 2000),
}


def main(argv: list[str]) -> None:
    targets = list(_SAMPLE_INPUTS)
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        corpus_directory = directory / "corpus"
        corpus_directory.mkdir()
        for index, sample in enumerate(_SAMPLE_INPUTS.values()):
            (corpus_directory / str(index)).write_bytes(bytes([index]) + sample)

        def test_one_input(data):
            target_index = data[0] % len(targets) if data else 0
            with suppress(UserError, FetchError):
                targets[target_index](data[1:], directory)

        arguments = ["fuzz", str(corpus_directory), "-max_total_time=120", "-timeout=5", *argv]
        atheris.Setup(arguments, test_one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1:])
