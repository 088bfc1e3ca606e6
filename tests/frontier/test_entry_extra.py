"""The stored text of each kind of entry extra."""

import pytest

from searchengine.fetch.redirects import RedirectChain
from searchengine.frontier.contract import Entry, compute_url_key
from searchengine.frontier.entry_extra import (
    Batch,
    ControlExpectation,
    PageExtra,
    RequestExtra,
    SitemapExtra,
    decode_extra,
    encode_extra,
)


@pytest.mark.parametrize(
    ("extra", "text"),
    [
        (PageExtra(), ""),
        (PageExtra(is_repeat=True, is_speculative=True), '{"again":true,"guess":true}'),
        (PageExtra(is_sample=True), '{"sample":true}'),
        (PageExtra(must_render=False), '{"render":false}'),
        (PageExtra(chain=RedirectChain([], [], "/?s=1")), '{"chain":{"exact":"/?s=1"}}'),
        (
            PageExtra(chain=RedirectChain(["/a"])),
            '{"chain":{"visited":["/a"],"cookies":[],"exact":""}}',
        ),
        (
            PageExtra(control=ControlExpectation([1, 0, 3], ["sid"])),
            '{"control":{"fingerprint":[1,0,3],"names":["sid"]}}',
        ),
        (SitemapExtra(), '{"listing":1}'),
        (
            SitemapExtra(level=2, is_feed=True, is_offsite=True),
            '{"listing":2,"feed":true,"offsite":true}',
        ),
        (RequestExtra(""), '{"request":""}'),
        (PageExtra(is_rescan=True), '{"rescan":true}'),
    ],
)
def test_extra_has_a_fixed_stored_text(extra, text):
    assert encode_extra(extra) == text
    assert decode_extra(text) == extra


def test_batch_is_stored_with_the_sources_of_its_urls():
    batch = Batch({"http://a.test/b": [2, -7]}, [5])
    entry = batch.make_entry("http://a.test/", 0)
    assert entry.extra == '{"hint":{"urls":{"http://a.test/b":[2,-7]},"pages":[5]}}'
    assert decode_extra(entry.extra) == PageExtra(is_batch=True)
    assert Batch.from_entry(entry) == batch


@pytest.mark.parametrize(
    ("text", "expected_batch"),
    [
        ('{"hint":["/a","/b"]}', Batch({"/a": (2, 7), "/b": (2, 7)})),
        ('{"hint":true}', Batch({"/own": (2, 7)})),
        ('{"hint":"unread","requeue":0}', Batch(page_keys=[compute_url_key("/own")])),
    ],
)
def test_each_form_of_an_old_batch_is_decoded(text, expected_batch):
    assert decode_extra(text) == PageExtra(is_batch=True)
    assert Batch.from_entry(Entry(1, "/own", "h", 2, parent_key=7, extra=text)) == expected_batch
