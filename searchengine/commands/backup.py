"""The `backup` command, which writes a consistent copy of a project, even during a crawl."""

import argparse

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.config.values import get_path
from searchengine.errors import InvalidInputError
from searchengine.system.terminal import sanitize_line


class BackupCommand(DataCommand, ScrapyCommand):
    usage = "DIRECTORY [options]"
    summary = "Copy the configuration, corpus, index and job, even during a crawl"

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.backup.project import create_backup

        if len(args) != 1 or not args[0]:
            raise InvalidInputError(
                "name one new or empty directory, as in: backup /mnt/backups/monday"
            )
        target_directory = get_path({"DIRECTORY": args[0]}, "DIRECTORY")
        result = create_backup(self.settings, target_directory)
        for notice in result.notices:
            print(f"note: {sanitize_line(notice)}")
        print(
            sanitize_line(
                f"Backed up to {target_directory}. Records: {result.record_count:,}."
                f" Jobs: {result.job_count:,}. Index: {'yes' if result.has_index else 'no'}."
            )
        )
