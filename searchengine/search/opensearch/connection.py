"""The connection to OpenSearch. No error message may contain the password."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from searchengine.errors import (
    InvalidInputError,
    NewerFormatError,
    ServerUnreachableError,
    UserError,
)
from searchengine.search.index.manifest import IndexNotFoundError

FORMAT_VERSION = 2
_URL_SYNTAX = "http[s]://[USER:PASSWORD@]HOST[:PORT][/INDEX], with the password percent-encoded"
_INDEX_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,200}")
_TIMEOUT_SECONDS = 60
# The HTTP statuses of a cluster that is starting, overloaded or relocating shards.
_TRANSIENT_STATUSES = (429, 502, 503, 504)


class Connection:
    """A client for the cluster and the index that `url` names."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            port = parts.port or (443 if parts.scheme == "https" else 9200)
        except ValueError:
            raise InvalidInputError(f"OPENSEARCH_URL must be {_URL_SYNTAX}") from None
        self.index_name = parts.path.strip("/") or "searchengine"
        is_http = parts.scheme in ("http", "https") and parts.hostname
        if (
            not (is_http and _INDEX_NAME.fullmatch(self.index_name))
            or parts.query
            or parts.fragment
        ):
            raise InvalidInputError(
                f"OPENSEARCH_URL must be {_URL_SYNTAX}; INDEX must be in lower case"
            )
        try:
            from opensearchpy import OpenSearch
        except ImportError:
            raise InvalidInputError(
                "OPENSEARCH_URL requires the client library: pip install opensearch-py"
            ) from None
        logging.getLogger("opensearch").setLevel(logging.CRITICAL)
        password = unquote(parts.password or "") or os.environ.get("OPENSEARCH_PASSWORD", "")
        self.display_name = f"OpenSearch at {parts.hostname}:{port}"
        self.client: Any = OpenSearch(
            [{"host": parts.hostname, "port": port}],
            use_ssl=parts.scheme == "https",
            http_auth=(unquote(parts.username), password) if parts.username else None,
            timeout=_TIMEOUT_SECONDS,
            max_retries=1,
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        from opensearchpy import exceptions

        try:
            yield
        except exceptions.SSLError as error:
            raise UserError(
                f"{self.display_name}: {error.error}; set SSL_CERT_FILE to its CA certificate"
            ) from None
        except exceptions.ConnectionError:
            raise ServerUnreachableError(f"cannot reach {self.display_name}") from None
        except exceptions.AuthenticationException, exceptions.AuthorizationException:
            raise InvalidInputError(
                f"{self.display_name} rejected the user name or password"
            ) from None
        except exceptions.TransportError as error:
            if error.error == "index_not_found_exception":
                raise IndexNotFoundError(
                    f"{self.display_name} has no index {self.index_name}; run: searchengine index"
                ) from None
            raise self.make_status_error(error.status_code, str(error.error)) from None
        except exceptions.SerializationError:
            raise UserError(f"{self.display_name} sent a response that is not JSON") from None

    def make_status_error(self, status: object, cause: str) -> UserError:
        error_type = ServerUnreachableError if status in _TRANSIENT_STATUSES else UserError
        return error_type(f"{self.display_name} returned status {status}: {cause:.300}")

    def run_search(self, body: dict[str, Any]) -> Any:
        """Run the search request `body` with global term statistics. A failed shard is an error."""
        return self.client.search(
            index=self.index_name,
            body=body,
            search_type="dfs_query_then_fetch",
            allow_partial_search_results=False,
        )

    def fetch_metadata(self) -> dict[str, Any]:
        """Return the index's format `version`, user `dictionary` and `uuid`."""
        response = self.client.indices.get(index=self.index_name)
        try:
            [index] = response.values()
            metadata = index["mappings"]["_meta"]["searchengine"]
        except AttributeError, KeyError, TypeError, ValueError:
            raise InvalidInputError(
                f"{self.display_name}: the index {self.index_name} was not created by searchengine"
            ) from None
        if metadata["version"] > FORMAT_VERSION:
            raise NewerFormatError(
                f"the index in {self.display_name}", metadata["version"], FORMAT_VERSION
            )
        return {**metadata, "uuid": index["settings"]["index"]["uuid"]}
