"""Run benchmarks: ``python -m bench [NAME ...] [OPTION ...]``. Options apply to the last NAME."""

import sys
from importlib import import_module
from itertools import takewhile

BENCHMARK_MODULES = {
    "speed": "bench.crawl.speed",
    "broad": "bench.crawl.broad",
    "coordinator": "bench.crawl.coordinator",
    "politeness": "bench.crawl.politeness",
    "scale": "bench.crawl.scale",
    "order": "bench.crawl.order",
    "applications": "bench.crawl.applications",
    "signed_in": "bench.crawl.signed_in",
    "rendering": "bench.crawl.rendering",
    "redis": "bench.cluster.redis",
    "kvrocks": "bench.cluster.kvrocks",
    "kills": "bench.robustness.kills",
    "backups": "bench.robustness.backups",
    "soak": "bench.robustness.soak",
    "fuzz": "bench.robustness.fuzz",
    "conformance": "bench.robustness.conformance",
    "commands": "bench.corpus.commands",
    "compaction": "bench.corpus.compaction",
    "search": "bench.search.speed",
    "search_quality": "bench.search.quality",
    "search_duplicates": "bench.search.duplicates",
    "console": "bench.console.speed",
    "console_demo": "bench.console.demo",
    "text": "bench.text",
    "freshness": "bench.freshness",
}
DEFAULT_BENCHMARKS = (
    "speed",
    "broad",
    "coordinator",
    "redis",
    "search",
    "text",
    "freshness",
    "rendering",
    "applications",
)


def main(argv: list[str]) -> int:
    names = list(takewhile(BENCHMARK_MODULES.__contains__, argv))
    options = argv[len(names) :]
    if options and not names:
        print(f"{__doc__}\nNAME is one of: {', '.join(BENCHMARK_MODULES)}", file=sys.stderr)
        return 2
    names = names or list(DEFAULT_BENCHMARKS)
    has_failed = False
    for number, name in enumerate(names, 1):
        print(f"\n# {name}\n", flush=True)
        module = import_module(BENCHMARK_MODULES[name])
        has_failed |= bool(module.main(options if number == len(names) else []))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
