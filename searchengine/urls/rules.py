"""The link rules that depend only on a URL and its depth."""

import re
from dataclasses import dataclass
from typing import Literal

from searchengine import defaults
from searchengine.urls.actions import is_action
from searchengine.urls.normalization import WEB_SCHEMES, get_host
from searchengine.urls.patterns import UrlPattern
from searchengine.urls.traps import TrapRule, check_url_structure

# The name of every rule that can reject a link. These names are stored and documented.
Rule = Literal[
    "invalid", "scheme", "length", "suffix", "scope", "allow", "deny", "depth", "endless_chain",
    "action", "soft_404", "robots", "nofollow", "noindex", "content_type", "binary", "no_content",
    "host_budget", "domain_budget", "subdomains", "query_combinations", "calendar", "no_yield",
    "document", "links_per_page", "urls_per_listing", "listing_depth", "guess", "shell", "sign_in",
    "removed",
] | TrapRule  # fmt: skip

_DOCUMENT_SUFFIXES = frozenset(
    ("pdf", "doc", "docx", "xls", "xlsx", "ppt", "pptx", "odt", "ods", "odp", "rtf")
)
FILE_SUFFIXES = frozenset(
    """
    7z apk appimage bin bz2 cab deb dll dmg exe gz img ipa iso jar msi pkg rar rpm tar tgz
    torrent war whl xz zip zst
    ai avif bmp eps gif heic ico jpeg jpg png ps psd svg tif tiff webp
    3gp aac aiff asf avi f4v flac flv m3u8 m4a m4v mid mkv mov mp3 mp4 mpeg mpg ogg ogv opus ra
    rm rmvb swf wav webm wma wmv
    chm epub mobi odg pps wps
    css eot js otf ttf wasm woff woff2
    """.split()  # noqa: SIM905
).union(_DOCUMENT_SUFFIXES)
# Suffixes that also end the names of products and sites.
_AMBIGUOUS_SUFFIXES = frozenset(("js", "css", "ai", "ps", "mov", "war", "cab"))
_PAGE_PATH = re.compile(r"/(?:wiki|item|blob|tree|tags?|topics?|packages?)/|(?::|%3A)[^/]*$", re.I)
_FILE_PATH = re.compile(
    r"/(?:js|css|static|assets|scripts?|styles?|dist|vendor|uploads?|images?|img|media|files|raw"
    r"|plain|downloads?|wp-content|wp-includes|_static)/|\.min\.\w+$",
    re.IGNORECASE,
)


def get_file_suffix(path: str) -> str:
    """Return the suffix of `path` if it is in FILE_SUFFIXES, or else an empty string."""
    suffix = path.rpartition(".")[2].lower()
    return suffix if suffix in FILE_SUFFIXES else ""


def _may_be_page(path: str, suffix: str) -> bool:
    """Return whether `path` may be a page despite its file `suffix`, as `/wiki/Node.js` is.

    The frontier skips such URLs on a host whose first few turn out to be files.
    """
    is_page_like = suffix in _AMBIGUOUS_SUFFIXES or bool(_PAGE_PATH.search(path))
    return is_page_like and not _FILE_PATH.search(path)


@dataclass(frozen=True, kw_only=True)
class LinkRules:
    """A job's link filters. Each `check_*` method returns the rule that rejects a link, or None."""

    allow: tuple[UrlPattern, ...] = ()
    deny: tuple[UrlPattern, ...] = ()
    # A spider's `allowed_domains`, each with a leading dot.
    domains: tuple[str, ...] = ()
    # Whether links with side effects, such as signing out or deleting, are followed.
    follow_action_links: bool = False
    follow_documents: bool = False
    max_length: int = defaults.URLLENGTH_LIMIT
    depth_limit: int = defaults.DEPTH_LIMIT
    max_link_chain: int = defaults.MAX_LINK_CHAIN

    def check_url(
        self,
        url: str,
        *,
        is_page: bool = True,
        is_sitemap: bool = False,
        is_explicit: bool = False,
        allow_offsite: bool = False,
    ) -> Rule | None:
        """Return the first rule that rejects the normalized `url`, or None.

        The suffix and action rules apply only if `is_page`. `is_sitemap` exempts a sitemap or feed
        from `allow`, and `allow_offsite` exempts a request from `domains`. With `is_explicit`, for
        a URL that the user supplied, only the scheme is checked.
        """
        if not url.startswith(WEB_SCHEMES):
            return "scheme"
        if is_explicit:
            return None
        if len(url) > self.max_length > 0:
            return "length"
        path, _, query = url[url.index("/", 8) :].partition("?")
        # The "document" rule is reported last, so that it counts only otherwise acceptable links.
        file_rule = None
        if is_page and (suffix := get_file_suffix(path)) and not _may_be_page(path, suffix):
            file_rule = self.check_file_suffix(suffix)
            if file_rule == "suffix":
                return file_rule
        if is_page and not self.follow_action_links and is_action(path, query):
            return "action"
        if (self.deny or self.allow or self.domains) and (
            rule := self.check_patterns(url, ignore_allow=is_sitemap, allow_offsite=allow_offsite)
        ):
            return rule
        return check_url_structure(path, query) or file_rule

    def check_patterns(
        self, url: str, *, ignore_allow: bool = False, allow_offsite: bool = False
    ) -> Rule | None:
        if any(pattern.matches_url(url) for pattern in self.deny):
            return "deny"
        if (
            self.allow
            and not ignore_allow
            and not any(pattern.matches_url(url, on_timeout=False) for pattern in self.allow)
        ):
            return "allow"
        if self.domains and not allow_offsite and not f".{get_host(url)}".endswith(self.domains):
            return "scope"
        return None

    def check_file_suffix(self, suffix: str) -> Rule | None:
        if suffix in _DOCUMENT_SUFFIXES:
            return None if self.follow_documents else "document"
        return "suffix"

    def check_depth(self, depth: int) -> Rule | None:
        if self.depth_limit:
            return "depth" if depth > self.depth_limit else None
        return "endless_chain" if depth > self.max_link_chain > 0 else None
