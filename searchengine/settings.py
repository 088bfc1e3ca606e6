"""The Scrapy project's settings. To override a default, add the setting at the end."""

from searchengine.defaults import *  # noqa: F403

BOT_NAME = "searchengine"
SPIDER_MODULES = ["searchengine.spiders"]
NEWSPIDER_MODULE = "searchengine.spiders"
COMMANDS_MODULE = "searchengine.commands"
ADDONS = {"searchengine.config.project.ProjectAddon": 0}
