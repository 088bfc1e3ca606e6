"""The docs list every setting, and their links resolve."""

import re

from scrapy.settings import default_settings

from searchengine import settings
from tests.project import ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def test_every_custom_setting_is_in_the_reference():
    reference = (ROOT / "docs/settings.md").read_text()
    custom_names = {name for name in vars(settings) if name.isupper()} - set(vars(default_settings))
    assert custom_names
    assert not {name for name in custom_names if f"`{name}`" not in reference}


def test_links_between_pages_resolve():
    for page in PAGES:
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                    for heading in headings
                ]
                assert anchor in slugs, (page.name, target, anchor)
