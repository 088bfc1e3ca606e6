"""The program of a secondary worker. Its arguments are its coordinator's version and socket."""

import gc
import sys

from searchengine import __version__


def main() -> None:
    _, coordinator_version, descriptor = sys.argv
    if coordinator_version != __version__:
        sys.exit(f"searchengine was upgraded from {coordinator_version}; restart the crawl")
    # Garbage collection would take a tenth of the imports' time.
    gc.set_threshold(1_000_000)

    from searchengine.extensions.secondary import run_worker

    run_worker(int(descriptor))


if __name__ == "__main__":
    main()
