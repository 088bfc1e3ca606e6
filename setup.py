"""For scrapyd-deploy, which builds an egg with this file. pyproject.toml describes the project."""

from setuptools import setup
from setuptools.command.bdist_egg import bdist_egg


class ScrapydEgg(bdist_egg):
    """scrapyd finds a project's settings through this entry point."""

    def run(self):
        self.distribution.entry_points["scrapy"] = ["settings = searchengine.settings"]
        super().run()


setup(cmdclass={"bdist_egg": ScrapydEgg})
