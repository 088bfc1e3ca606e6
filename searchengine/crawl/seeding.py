"""Adds a job's seeds to its frontier in batches, while the crawl runs."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from searchengine.config.crawl import Config
from searchengine.frontier.contract import Entry, Queue, compute_url_key
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.scope import is_request
from searchengine.frontier.worker.links import LinkBuffer, Role
from searchengine.frontier.worker.synchronizer import BackendThread, Synchronizer
from searchengine.store import Corpus
from searchengine.urls import seeds
from searchengine.urls.normalization import get_host, get_origin

_COMMIT_BATCH_SIZE = 30_000
_READ_BATCH_SIZE = 10_000
# Keys of the job's metadata.
_SEEDED_KEY = "seeded"
_CONTINUOUS_KEY = "continuous"


class Seeder:
    """Adds the seeds of a job config, or the due pages of a refresh job, to the frontier."""

    def __init__(
        self,
        links: LinkBuffer,
        synchronizer: Synchronizer,
        backend: BackendThread,
        job_config: JobConfig,
        config: Config,
    ) -> None:
        self._links = links
        self._synchronizer = synchronizer
        self._backend = backend
        self._job_config = job_config
        self._config = config
        self.is_done = False
        # Returns whether an edit of the scope may yet requeue URLs.
        self.is_scope_busy: Callable[[], bool] = lambda: False

    def expects_more(self) -> bool:
        """Return whether URLs may still arrive from a source other than this worker's pages."""
        return self.is_scope_busy()

    async def add_seeds(self, default_seeds: Sequence[str]) -> None:
        """Add the job config's seeds, or ``default_seeds`` if it has none."""
        job_config = self._job_config
        if job_config.refresh:
            urls = _iter_due_urls(
                self._config.data_dir, job_config, self._config.min_refresh_seconds
            )
            await self.register_user_urls(get_seeds(job_config, ())[0])
            await self._add_all(urls, "refresh", "exempt")
        else:
            seed_urls, version = get_seeds(job_config, default_seeds)
            # The whole scope must be known before the first page's links are tested against it.
            if (
                job_config.seed_file
                and job_config.scope != "web"
                and await self._get_seeded_version() != version
            ):
                await self.register_user_urls(
                    get_seeds(job_config, default_seeds, for_origins=True)[0]
                )
            await self._add_all(seed_urls, version, "seeds")
        self.is_done = True

    async def schedule_finished(self) -> None:
        """Requeue the finished URLs if the job has just become continuous, to schedule revisits.

        Those that have a stored page are read from the corpus, and not downloaded.
        """
        is_continuous = self._job_config.continuous
        was_continuous = await self._backend.call(lambda view: view.get_metadata(_CONTINUOUS_KEY))
        if is_continuous and not was_continuous:
            for queue in (Queue.DONE, Queue.ERROR):
                async for batch in self._backend.iter_entry_batches(queue):
                    for stored in batch:
                        if not is_request(stored.entry):
                            self._links.requeue_entry(stored.entry)
                    await self._synchronizer.wait_for_commit()
        if is_continuous != bool(was_continuous):
            await self._backend.call(
                lambda view: view.set_metadata({_CONTINUOUS_KEY: "1" if is_continuous else None})
            )

    async def register_user_urls(self, urls: Iterable[str]) -> None:
        """Record ``urls`` as user input for the scope and the address guard, but fetch none."""
        await self._add_all(urls, None, "user_urls")

    async def run(self) -> None:
        """Add the seeds that arrive while the job is open. Only a subclass has any."""

    async def _add_all(self, urls: Iterable[str], version: str | None, role: Role) -> None:
        """Add ``urls`` in ``role``, unless the job has already added this ``version`` of them."""
        epoch = self._backend.epoch
        if version and await self._get_seeded_version() == version:
            # Another worker may have added them since this one's last sync.
            await self._synchronizer.wait_for_commit()
            return
        source = iter(urls)
        pending_commit = None
        # One batch is read while the one before it is committed.
        while entries := await self._read_batch(source, one_per_origin=role == "user_urls"):
            if pending_commit:
                await pending_commit
            if role == "seeds" and self._job_config.has_file_seeds:
                # These roles have the same effect, but admission does not make them permanent.
                self._links.add_entries(entries, "user_urls")
                self._links.add_entries(entries, "exempt")
            else:
                self._links.add_entries(entries, role)
            pending_commit = self._synchronizer.wait_for_commit()
        if pending_commit:
            await pending_commit
        if version:
            await self._backend.call_unless_lost(
                epoch, lambda view: view.set_metadata({_SEEDED_KEY: version})
            )

    async def _read_batch(self, source: Iterator[str], *, one_per_origin: bool) -> list[Entry]:
        entries: dict[str, Entry] = {}
        while len(entries) < _COMMIT_BATCH_SIZE and (chunk := [*islice(source, _READ_BATCH_SIZE)]):
            url_by_key = dict(
                zip(map(get_origin, chunk) if one_per_origin else chunk, chunk, strict=True)
            )
            entries |= {
                key: self._links.make_entry(url)
                for key, url in url_by_key.items()
                if key not in entries
            }
            await asyncio.sleep(0)
        return [*entries.values()]

    async def _get_seeded_version(self) -> str | None:
        """Return the version of the last seed list that the job added completely."""
        metadata: dict[str, str] = await self._backend.call(
            lambda view: view.get_metadata(_SEEDED_KEY)
        )
        return metadata.get(_SEEDED_KEY)


MakeSeeder = Callable[[LinkBuffer, Synchronizer, BackendThread, JobConfig, Config], Seeder]


def get_seeds(
    job_config: JobConfig, default_seeds: Sequence[str], *, for_origins: bool = False
) -> tuple[Iterable[str], str]:
    """Return the seeds of ``job_config``, and a version string that changes when they do.

    With ``for_origins``, a seed file is read faster, but only the origins of the URLs are exact.
    """
    if not job_config.seed_file:
        listed_urls = job_config.seeds or default_seeds
        return listed_urls, str(compute_url_key(" ".join(listed_urls)))
    urls = seeds.read_seed_file(Path(job_config.seed_file), origins_only=for_origins)
    return urls, f"{job_config.seed_file} {job_config.seed_version}"


def _iter_due_urls(data_dir: Path, job_config: JobConfig, min_interval: float) -> Iterator[str]:
    """Yield the due URLs in the corpus, removed ones too, that the rules and scope allow."""
    now = time.time()
    rules = job_config.build_link_rules()
    admission = job_config.build_admission_policy()
    scope = {admission.get_scope_counter(get_host(url)) for url in get_seeds(job_config, ())[0]}
    with closing(Corpus(data_dir)) as corpus:
        for page in corpus.iter_pages():
            in_scope = not scope or admission.get_scope_counter(get_host(page.url)) in scope
            if (
                in_scope
                and page.is_due(now, min_interval)
                and not rules.check_url(page.url, is_page=False)
            ):
                yield page.url
