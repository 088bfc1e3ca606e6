"""Detect mistyped names of settings, arguments and components, and settings that have no effect.

Users have settings and arguments of their own, so a name that resembles no known one is accepted.
A Scrapy setting that would have no effect here is rejected rather than ignored.
"""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings, default_settings

from searchengine import defaults
from searchengine.errors import InvalidInputError

SPIDER_ARGUMENTS = ("seeds", "scope", "allow", "deny", "topics", "refresh", "continuous")
PROJECT_SETTINGS = frozenset(filter(str.isupper, vars(defaults))) | {"REDIS_DB", "REDIS_PARAMS"}
KNOWN_SETTINGS = PROJECT_SETTINGS | frozenset(filter(str.isupper, vars(default_settings)))
COMPONENT_TABLES = (
    "DOWNLOAD_HANDLERS",
    "DOWNLOADER_MIDDLEWARES",
    "SPIDER_MIDDLEWARES",
    "ITEM_PIPELINES",
    "EXTENSIONS",
    "FEED_EXPORTERS",
)

# Matches one inserted or deleted letter in a name of five, or one wrong letter in a name of eight.
_TYPO_SIMILARITY = 0.86


_SCRAPY_DEFAULT = object()


def find_closest_name(name: str, candidates: Collection[str], cutoff: float = 0.6) -> str | None:
    """Return the one of `candidates` most similar to `name`, ignoring case, or None.

    An anagram is preferred. Any other match needs a similarity ratio of at least `cutoff`.
    """
    spellings = {candidate.lower(): candidate for candidate in sorted(candidates)}
    anagrams = [spelling for spelling in spellings if sorted(spelling) == sorted(name.lower())]
    matches = anagrams or get_close_matches(name.lower(), spellings, 1, cutoff)
    return spellings[matches[0]] if matches else None


def is_mistyped_argument(name: str) -> bool:
    return name not in SPIDER_ARGUMENTS and bool(
        name in KNOWN_SETTINGS or find_closest_name(name, SPIDER_ARGUMENTS, 0.8)
    )


def build_unknown_argument_error(name: str) -> InvalidInputError:
    if suggestion := find_closest_name(name, SPIDER_ARGUMENTS):
        advice = f"did you mean {suggestion}?"
    elif suggestion := find_closest_name(name.replace("http_", "httpauth_"), KNOWN_SETTINGS, 0.75):
        advice = f"did you mean the setting {suggestion}?"
    else:
        advice = f"its arguments are {', '.join(SPIDER_ARGUMENTS)}"
    return InvalidInputError(f"the spider has no argument {name!r}; {advice}")


def check_user_setting_names(names: Iterable[str]) -> None:
    """Raise `InvalidInputError` for a typo in `names`, from a command line or searchengine.toml."""
    for name in set(names) - KNOWN_SETTINGS:
        if name in SPIDER_ARGUMENTS:
            raise InvalidInputError(f"there is no setting {name}; it is an argument of the spider")
        if suggestion := find_closest_name(name, KNOWN_SETTINGS, _TYPO_SIMILARITY):
            raise _build_unknown_setting_error(name, suggestion)


def check_setting_names(settings: BaseSettings) -> None:
    """Raise `InvalidInputError` for a mistyped setting name or component path in `settings`.

    The check is looser for settings from Python code, which may define any constant, such as
    USER_AGENTS.
    """
    for name in map(str, set(settings) - KNOWN_SETTINGS):
        if (settings.getpriority(name) or 0) > SETTINGS_PRIORITIES["spider"] + 1:
            check_user_setting_names([name])
        elif (
            suggestion := find_closest_name(name, PROJECT_SETTINGS, _TYPO_SIMILARITY)
        ) and not name.startswith(suggestion):
            raise _build_unknown_setting_error(name, suggestion)
    for table in COMPONENT_TABLES:
        if isinstance(settings[table], Mapping):
            _check_components(table, settings[table])


def _check_components(table: str, components: Iterable[object]) -> None:
    default_paths = getattr(defaults, table)
    for path in components:
        if (
            isinstance(path, str)
            and path.startswith("searchengine.")
            and path not in default_paths
            and (suggestion := find_closest_name(path, default_paths, 0.9))
        ):
            raise InvalidInputError(f"{table}: there is no {path}; did you mean {suggestion}?")


def _build_unknown_setting_error(name: str, suggestion: str) -> InvalidInputError:
    return InvalidInputError(f"there is no setting {name}; did you mean {suggestion}?")


class UnsupportedSetting(NamedTuple):
    advice: str
    # The one value that is allowed, because it describes what the crawler does anyway.
    accepted_value: object = _SCRAPY_DEFAULT


def _build_entries(
    names: str, advice: str, accepted_value: object = _SCRAPY_DEFAULT
) -> dict[str, UnsupportedSetting]:
    return dict.fromkeys(names.split(), UnsupportedSetting(advice, accepted_value))


_QUEUE_SETTINGS = "SCHEDULER_DISK_QUEUE SCHEDULER_MEMORY_QUEUE SCHEDULER_PRIORITY_QUEUE"
_START_QUEUE_SETTINGS = "SCHEDULER_START_DISK_QUEUE SCHEDULER_START_MEMORY_QUEUE"

UNSUPPORTED_SETTINGS = {
    **_build_entries("AUTOTHROTTLE_ENABLED", "a slow host already gets a longer delay"),
    **_build_entries(
        "DOWNLOAD_DELAY_JITTER RANDOMIZE_DOWNLOAD_DELAY", "a delay is never shortened", 0
    ),
    **_build_entries("CONCURRENT_REQUESTS_PER_IP", "use CONCURRENT_REQUESTS_PER_ADDRESS", 0),
    **_build_entries(
        f"DEPTH_PRIORITY {_QUEUE_SETTINGS} {_START_QUEUE_SETTINGS}", "use CRAWL_ORDER"
    ),
    **_build_entries("SCHEDULER_DEBUG", "a request that cannot be stored gets a warning"),
    **_build_entries("JOBDIR_SYNC_EVERY", "every change to a job is durable"),
    **_build_entries("DEPTH_STATS_VERBOSE DOWNLOADER_STATS", "see the crawl/* stats", 0),
    **_build_entries("JSONVALIDATION_ENABLED", "check the JSON in the callback"),
    **_build_entries("COMPRESSION_MAX_ENCODINGS", "up to four encodings are decoded"),
    **_build_entries("METAREFRESH_MAXDELAY METAREFRESH_IGNORE_TAGS", "a meta refresh is a link"),
    **_build_entries("METAREFRESH_SCRIPTING", "a meta refresh is a link, in <noscript> too", 0),
    **_build_entries("RETRY_PRIORITY_ADJUST", "a retry comes after its backoff", 0),
    **_build_entries("RETRY_GIVE_UP_LOG_LEVEL", "status lists the errors"),
    **_build_entries("ROBOTSTXT_PARSER", "the crawler has its own parser"),
    **_build_entries(
        "SCRAPER_SLOT_MAX_ACTIVE_SIZE RESPONSE_ROUGH_SIZE", "use RESPONSE_MAX_ACTIVE_SIZE"
    ),
    **_build_entries("FTP_USER FTP_PASSWORD FTP_PASSIVE_MODE", "only http and https are fetched"),
    **_build_entries("TWISTED_REACTOR", "the crawler runs on asyncio"),
}
# These are unsupported only with the built-in download handler. Another handler may use them.
HANDLER_UNSUPPORTED_SETTINGS = {
    **_build_entries("DNS_RESOLVER TWISTED_DNS_RESOLVER", "use DNS_SERVERS"),
    **_build_entries("DNSCACHE_ENABLED", "use DNSCACHE_SIZE"),
    **_build_entries("CONCURRENT_CONNECTIONS_PER_HANDLER", "use CONCURRENT_REQUESTS"),
    **_build_entries("DOWNLOAD_FAIL_ON_DATALOSS", "a truncated response is never stored"),
    **_build_entries("DOWNLOADER_CLIENT_TLS_METHOD", "use DOWNLOAD_TLS_MIN_VERSION"),
    **_build_entries(
        "DOWNLOADER_CLIENTCONTEXTFACTORY", "use the DOWNLOAD_TLS_* settings, or SSL_CERT_FILE"
    ),
    **_build_entries(
        "DOWNLOADER_CLIENT_TLS_VERBOSE_LOGGING", "status gives the cause of a TLS error"
    ),
    **_build_entries("HTTP2_MAX_FRAME_SIZE HTTPX_HTTP2_ENABLED", "the crawler speaks HTTP/1.1"),
    **_build_entries("RETRY_EXCEPTIONS", "every transient failure is retried"),
}
# Signals that are never sent: in any crawl, and with the built-in download handler.
UNSUPPORTED_SIGNALS = ("spider_state_loaded", "spider_state_saving")
HANDLER_UNSUPPORTED_SIGNALS = ("headers_received", "bytes_received")


def reject_unsupported_settings(
    settings: BaseSettings, unsupported: Mapping[str, UnsupportedSetting]
) -> None:
    for name, (advice, accepted_value) in unsupported.items():
        if settings.getpriority(name):
            expected = (
                getattr(default_settings, name)
                if accepted_value is _SCRAPY_DEFAULT
                else accepted_value
            )
            if _normalize_value(settings[name]) != _normalize_value(expected):
                raise InvalidInputError(f"{name} is not supported: {advice}")


def _normalize_value(value: object) -> str:
    """Return `value` as a string that is the same for a Python and a command-line value."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value or 0)
    return {"false": "0", "true": "1"}.get(text.lower(), text.removesuffix(".0"))
