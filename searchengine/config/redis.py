"""Connect to Redis with scrapy-redis's settings. No error message here includes the URL."""

import os
import re
from urllib.parse import urlsplit

from redis.backoff import NoBackoff
from redis.exceptions import RedisError
from redis.retry import Retry
from scrapy.settings import BaseSettings
from scrapy_redis.connection import get_redis_from_settings

from searchengine import defaults
from searchengine.config.values import get_dict
from searchengine.errors import InvalidInputError
from searchengine.frontier.redis.connection import RedisConnection

_URL_SYNTAX = "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix://PATH"
_TIMEOUT_SECONDS = 5


def connect_redis(settings: BaseSettings) -> RedisConnection:
    _check_url(str(settings["REDIS_URL"]))
    name = str(settings["REDIS_CRAWL"] or defaults.REDIS_CRAWL)
    if not re.fullmatch(r"[\w.-]+", name):
        raise InvalidInputError(
            f"REDIS_CRAWL: {name!r} may contain only letters, digits, _, . and -"
        )
    try:
        client = get_redis_from_settings(_build_client_settings(settings))
        # A connection checks its options when it is constructed, without opening a socket.
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)
    except TypeError, ValueError, RedisError:
        raise InvalidInputError(
            "REDIS_URL or REDIS_PARAMS has an option that redis-py rejects"
        ) from None
    return RedisConnection(client, name)


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_tcp = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        is_valid = re.fullmatch(r"/?\d*", parts.path) if is_tcp else url.startswith("unix://")
    except ValueError:
        is_valid = False
    # An @ in the query or fragment means that part of the password would be parsed as the host.
    if not is_valid or "@" in parts.query + parts.fragment:
        raise InvalidInputError(
            f"REDIS_URL must be {_URL_SYNTAX}, with any / ? # in a password percent-encoded"
        )


def _build_client_settings(settings: BaseSettings) -> BaseSettings:
    params = {
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        # Callers do their own retries, so the client fails at once.
        "retry": Retry(NoBackoff(), 0),
        "password": os.environ.get("REDISCLI_AUTH"),
        **get_dict(settings, "REDIS_PARAMS"),
    }
    return BaseSettings(
        {
            "REDIS_URL": settings["REDIS_URL"],
            "REDIS_DB": settings["REDIS_DB"],
            "REDIS_PARAMS": params,
        }
    )
