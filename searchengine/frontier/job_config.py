"""A job's configuration. It is stored with the job, so that a resume needs no arguments."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, cast, get_args

import orjson

from searchengine import defaults
from searchengine.errors import InvalidInputError
from searchengine.frontier.admission import AdmissionPolicy, Scope
from searchengine.frontier.contract import FrontierView
from searchengine.system.key_map import KeyMap
from searchengine.urls.patterns import UrlPattern
from searchengine.urls.rules import LinkRules

CRAWL_ORDERS = ("bfs", "dfs", "best")
SEED_FIELDS = ("seeds", "seed_file", "seed_version")
_METADATA_KEY = "plan"
# A copy of the revisions for workers to poll, since the configuration may list many seeds.
_REVISIONS_METADATA_KEY = "revision/plan"


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """The seeds, scope, limits and remembered settings of a job.

    The `config` package addresses the fields from `seeds` to `settings` by name, and those names
    are stored in `file_keys` and `file_seeds`. They therefore cannot be renamed.
    """

    job_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    # Either normalized URLs, or the path of a seed file with its size and modification time.
    seeds: list[str] = field(default_factory=list)
    seed_file: str = ""
    seed_version: str = ""
    refresh: bool = False
    continuous: bool = False
    scope: str = "web"
    # A pattern, or a list of patterns of which any may match.
    allow: str | list[str] = ""
    deny: str | list[str] = ""
    domains: list[str] = field(default_factory=list)
    topics: str = ""
    order: str = defaults.CRAWL_ORDER
    depth_limit: int = defaults.DEPTH_LIMIT
    max_url_length: int = defaults.URLLENGTH_LIMIT
    max_chain: int = defaults.MAX_LINK_CHAIN
    actions: bool = defaults.ACTION_LINKS_ENABLED
    documents: bool = defaults.DOCUMENTS_ENABLED
    # The budgets that the user set, by lower-case setting name.
    budgets: dict[str, int] = field(default_factory=dict)
    # The other remembered settings, such as DOWNLOAD_DELAY, by name.
    settings: dict[str, Any] = field(default_factory=dict)

    # When the job was created, or 0 if an earlier release stored the configuration.
    start_time: float = 0
    # The keys whose values come from searchengine.toml, or None if no file configures the job.
    file_keys: list[str] | None = None
    # The file's SEED_FIELDS. Those seeds stay in the scope while the command line overrides them.
    file_seeds: dict[str, Any] = field(default_factory=dict)
    deleted_seed_domains: list[str] = field(default_factory=list)
    # Incremented when stored URLs may have left or entered the scope.
    scope_revision: int = 0
    # Incremented when links that were rejected may now be admitted.
    link_revision: int = 0
    link_revision_time: float = 0

    def __post_init__(self) -> None:
        if self.scope not in get_args(Scope):
            raise InvalidInputError(f"scope: {self.scope!r} is not one of web, domain, host")
        if self.order not in CRAWL_ORDERS:
            raise InvalidInputError(
                f"CRAWL_ORDER: {self.order!r} is not one of {', '.join(CRAWL_ORDERS)}"
            )
        if self.refresh and self.continuous:
            raise InvalidInputError(
                "refresh=1 and continuous=1 do not go together: a continuous crawl already"
                " revisits its pages"
            )
        self.build_link_rules()  # Raises for an invalid pattern.

    @property
    def reads_anchors(self) -> bool:
        return self.order == "best" and bool(self.topics)

    @property
    def has_file_seeds(self) -> bool:
        # The key "seeds" stands for `seed_file` too.
        return "seeds" in (self.file_keys or ())

    @property
    def has_readable_seeds(self) -> bool:
        """Whether the seed files, if there are any, exist on this machine."""
        paths = filter(None, (self.seed_file, self.file_seeds.get("seed_file")))
        return all(Path(path).exists() for path in paths)

    def build_link_rules(self) -> LinkRules:
        return LinkRules(
            allow=_compile_patterns("allow", self.allow),
            deny=_compile_patterns("deny", self.deny),
            domains=tuple("." + domain for domain in self.domains),
            follow_action_links=self.actions,
            follow_documents=self.documents,
            max_length=self.max_url_length,
            depth_limit=self.depth_limit,
            max_link_chain=self.max_chain,
        )

    def build_admission_policy(self) -> AdmissionPolicy:
        """Return the policy that enforces the job's scope and budgets.

        Budgets count every URL that a job has ever admitted, so a continuous crawl would exhaust
        any of them. By default it has no URL budgets, and its subdomain budget renews daily.
        """
        budgets = {name: limit for name, limit in self.budgets.items() if name != "query_budget"}
        if self.continuous:
            budgets = {"host_budget": 0, "domain_budget": 0} | budgets
        is_renewed = self.continuous and "subdomain_budget" not in budgets
        return AdmissionPolicy(
            scope=cast("Scope", self.scope),
            renewal_start_time=self.start_time if is_renewed else 0,
            records_seeds=self.file_keys is not None,
            is_edited=bool(self.scope_revision),
            **budgets,
        )

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with the fields in `overrides`, whose budgets and settings are merged in.

        Raises InvalidInputError for a value that an existing job cannot take.
        """
        for name, current in (("scope", self.scope), ("order", self.order)):
            if overrides.get(name, current) != current:
                raise InvalidInputError(
                    f"this job's {name} is {current}; to change it, start a new job"
                )
        if overrides.get("topics") and self.order != "best":
            raise InvalidInputError(
                "topics: they have an effect only in a job with CRAWL_ORDER=best"
            )
        merged = {
            "budgets": self.budgets | overrides.get("budgets", {}),
            "settings": self.settings | overrides.get("settings", {}),
        }
        return replace(self, **{**overrides, **merged})

    def save(self, backend: FrontierView, *, overwrite: bool = True) -> None:
        encoded = orjson.dumps(_STORED_KEYS.encode(self), default=list).decode()
        backend.set_metadata(
            {_METADATA_KEY: encoded, _REVISIONS_METADATA_KEY: self._format_revisions()},
            overwrite=overwrite,
        )

    def is_outdated(self, backend: FrontierView) -> bool:
        """Return whether the configuration in `backend` has other revisions than this one."""
        revisions = self._format_revisions()
        metadata = backend.get_metadata(_REVISIONS_METADATA_KEY)
        return metadata.get(_REVISIONS_METADATA_KEY, revisions) != revisions

    def _format_revisions(self) -> str:
        return f"{self.scope_revision} {self.link_revision}"

    @classmethod
    def load(cls, backend: FrontierView) -> JobConfig | None:
        encoded = backend.get_metadata(_METADATA_KEY).get(_METADATA_KEY)
        return _STORED_KEYS.decode(orjson.loads(encoded)) if encoded else None


_STORED_KEYS = KeyMap(
    JobConfig,
    job_id="job",
    seeds="seeds",
    seed_file="seed_file",
    seed_version="seed_version",
    refresh="refresh",
    continuous="continuous",
    scope="scope",
    allow="allow",
    deny="deny",
    domains="domains",
    topics="topics",
    order="order",
    depth_limit="depth_limit",
    max_url_length="max_url_length",
    max_chain="max_chain",
    actions="actions",
    documents="documents",
    budgets="budgets",
    settings="settings",
    start_time="start_time",
    file_keys="file_keys",
    file_seeds="file_seeds",
    deleted_seed_domains="deleted_seed_domains",
    scope_revision="scope_revision",
    link_revision="link_revision",
    link_revision_time="link_revision_time",
)


def _compile_patterns(name: str, patterns: str | list[str]) -> tuple[UrlPattern, ...]:
    texts = [patterns] if isinstance(patterns, str) else patterns
    return tuple(UrlPattern(name, text) for text in texts if text)
