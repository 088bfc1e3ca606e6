"""Bit flags that describe an element's purpose, derived from its tag, role, classes and id.

All flags fit in 64 bits. Their order is part of the classifier's input, so any change requires
retraining.
"""

import re
from functools import lru_cache

# For each flag, the tags and ARIA roles that set it.
_TAGS_BY_FLAG = {
    "nav": "nav menu navigation menubar search toolbar",
    "header": "header banner",
    "footer": "footer contentinfo",
    "aside": "aside complementary",
    "main": "main",
    "article": "article",
    "section": "section tabpanel region",
    "form": "form fieldset",
    "dialog": "dialog alertdialog alert tooltip",
    "noscript": "noscript noframes",
    "control": "button label legend tab option menuitem",
    "figure": "figure figcaption",
    "quote": "blockquote",
    "details": "details summary",
    "table": "table",
    "list": "ul ol dl",
    "item": "li dd",
    "term": "dt caption",
    "cell": "td th",
    "paragraph": "p",
    "code": "pre",
    "h1": "h1",
    "h2": "h2",
    "h3": "h3",
    "h4": "h4 h5 h6",
    "hidden": "",
}
# For each flag, the words in a class name or id that set it. Some are pinyin.
_WORDS_BY_FLAG = {
    ".body": """articlebody articlecontent postcontent postbody entrycontent artibody richtext prose
        markdown rte wysiwyg zoom zhengwen neirong newscontent newstext articletext detailcontent
        maincontent parseroutput storybody cooked""",
    ".content": "content contents cont con cnt contentarea nr",
    ".text": "text txt body copy editor rich",
    ".article": "article art entry story blog news arc wenzhang",
    ".post": "post postmessage message msg thread topic answer question floor",
    ".main": "main primary",
    ".detail": """detail details description desc overview spec specs specifications feature
        features intro summary abstract lead""",
    ".docs": """doc docs document documentation chapter sect section refsect highlight code note
        admonition wiki""",
    ".product": "product products goods price sku",
    ".faq": "faq faqs accordion collapse tab tabs",
    ".hero": "hero masthead jumbotron",
    ".title": "title tit headline heading subtitle",
    ".card": "card cards tile teaser excerpt item grid list listing results feed",
    ".comment": "comment comments commentlist discussion disqus respond cmt pinglun liuyan",
    ".reply": "reply replies",
    ".review": "review reviews rating ratings testimonial testimonials quote",
    ".nav": """nav navbar navigation navheader navfooter navbox menu submenu menubar megamenu
        dropdown topbar toolbar drawer daohang""",
    ".crumbs": "breadcrumb breadcrumbs crumb crumbs bread location position weizhi mbx",
    ".paging": "pagination pager paging prev previous next pages fenye",
    ".header": "header head hd top",
    ".footer": "footer foot ft bottom colophon dibu",
    ".legal": "copyright disclaimer disclosure legal license statement shengming banquan",
    ".side": "sidebar side aside rail secondary sider sidenav sphinxsidebar",
    ".right": "right left",
    ".widget": "widget widgets module box panel",
    ".related": """related relate relative recommend recommended recommendations similar popular
        trending hot rank latest recent more upsell xiangguan tuijian remen paihang""",
    ".share": "share sharing social follow like likes qrcode weixin wechat fenxiang",
    ".ad": "ad ads adv advert advertisement sponsor sponsored promo banner cta guanggao",
    ".signup": """newsletter subscribe subscription signup login signin register form contact btn
        button""",
    ".popup": "cookie cookies consent gdpr modal popup overlay dialog tooltip toast notice alert",
    ".author": "author authors bio byline profile avatar user username member signature sign",
    ".meta": "meta info date time source tag tags category categories stats tools actions",
    ".caption": "caption credit figure image img photo gallery video",
    ".toc": "toc tableofcontents ofcontents outline catalog mulu",
    ".notes": "footnote footnotes references reference reflist bibliography citation",
    ".filter": "filter filters facet facets sort search cart",
    ".slider": "carousel slider swiper slick slide",
    ".hidden": "hidden hide sronly visuallyhidden screenreader skip mobile noprint",
}
FLAGS = {name: 1 << bit for bit, name in enumerate([*_TAGS_BY_FLAG, *_WORDS_BY_FLAG])}
TAG_FLAGS = {tag: FLAGS[name] for name, tags in _TAGS_BY_FLAG.items() for tag in tags.split()}
_WORD_FLAGS = {
    word: FLAGS[name] for name, words in _WORDS_BY_FLAG.items() for word in words.split()
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MAX_ATTRIBUTE_LENGTH = 300


def combine_flags(names: str) -> int:
    return sum({FLAGS[name] for name in names.split()})


HEADING_FLAGS = combine_flags("h1 h2 h3 h4")
H1_FLAG = FLAGS["h1"]


@lru_cache(1 << 14)
def compute_attribute_flags(value: str | None) -> int:
    """Return the flags for the `value` of a `class`, `id` or `itemprop` attribute."""
    flags = 0
    for name in value[:_MAX_ATTRIBUTE_LENGTH].split() if value else ():
        flags |= _compute_name_flags(name)
    return flags


@lru_cache(1 << 15)
def _compute_name_flags(name: str) -> int:
    """Return the flags for each word of `name` and each adjacent pair, as in `post-content`."""
    flags = 0
    previous_word = ""
    for word in map(str.lower, _WORD.findall(name)):
        flags |= _WORD_FLAGS.get(word, 0) | _WORD_FLAGS.get(previous_word + word, 0)
        previous_word = word
    return flags
