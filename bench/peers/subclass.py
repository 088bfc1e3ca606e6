"""A spider that overrides ``parse``, which makes every page go through Scrapy's scraper."""

from searchengine.spiders.portal import PortalSpider


class SubclassSpider(PortalSpider):
    name = "subclass"

    def parse(self, response):
        yield from super().parse(response)
