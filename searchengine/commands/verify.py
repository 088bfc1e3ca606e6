"""The `verify` command, which checks a corpus for damage and can repair a project."""

import argparse
from typing import TYPE_CHECKING

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.errors import Damaged, InvalidInputError
from searchengine.system.terminal import sanitize_line

if TYPE_CHECKING:
    from searchengine.store.salvage import Repair


class VerifyCommand(DataCommand, ScrapyCommand):
    usage = "[--rebuild] [options]"
    summary = "Check the corpus for damage"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "--rebuild",
            action="store_true",
            help="first repair a copy that was taken during a crawl, or a lost or damaged catalog",
        )

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.store.recovery import COPY_ADVICE
        from searchengine.store.verify import verify_corpus

        if args:
            raise InvalidInputError("verify takes no argument; name the corpus with -s DATA_DIR")
        if opts.rebuild:
            from searchengine.backup.repair import repair_project

            is_repaired = False
            for repair in repair_project(self.settings):
                print(sanitize_line(_format_repair(repair)), flush=True)
                is_repaired = True
            if not is_repaired:
                print("No catalog was rebuilt.")
        report = verify_corpus(self.data_dir)
        for notice in report.notices:
            print(f"note: {sanitize_line(notice)}")
        for problem in report.problems:
            print(f"damage: {sanitize_line(problem)}")
        if report.omitted_problem_count:
            print(f"damage: and {report.omitted_problem_count:,} more")
        if report.problems:
            advice = "" if opts.rebuild else f"; {COPY_ADVICE}"
            raise Damaged(f"the corpus in {self.data_dir} is damaged{advice}")
        print(
            sanitize_line(
                f"OK: {self.data_dir} is intact. Records: {report.record_count:,}."
                f" Bytes of pages: {report.page_bytes:,}. Shards: {report.shard_count:,}."
            )
        )


def _format_repair(repair: Repair) -> str:
    directory = repair.directory
    return {
        "shard_salvaged": (
            f"Repaired {directory}. Records kept: {repair.retained_count:,}."
            f" Missing or incomplete: {repair.lost_count:,}."
            f" Set aside because no file has their URLs: {repair.unlisted_count:,}."
        ),
        "shard_skipped": f"Left the records of {directory} as they are: {repair.error_message}",
        "catalog_rebuilt": f"Rebuilt the catalog of {directory}.",
        "pages_reset": (
            f"URLs that lost their record, which the next crawl fetches: {repair.lost_count:,}."
        ),
        "index_cleared": (
            "Cleared the index, which did not match the corpus. Run: searchengine index"
        ),
        "job_rebuilt": (
            f"Rebuilt the job in {directory}. Run the crawl again, with the arguments that"
            " started it."
        ),
    }[repair.kind]
