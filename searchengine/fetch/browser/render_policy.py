"""Learns which of a host's pages need rendering.

Pages are in one class if they have the same URL pattern, scripts and content level. A render is a
gain if it adds words or links to the page that the server sent, and otherwise a miss.
"""

from dataclasses import astuple, dataclass

from xxhash import xxh32_intdigest

from searchengine.extract.app_shell import ContentLevel, PageProfile
from searchengine.system.cache import put_bounded

_MAX_PAGE_CLASSES = 48
# The number of consecutive misses after which a class is only sampled.
_TRIAL_COUNTS = {ContentLevel.SHELL: 4, ContentLevel.THIN: 2, ContentLevel.FULL: 1}
_TRIAL_COUNT_AFTER_GAIN = 16
# After this many sets of scripts without a gain, full pages with new scripts are only sampled.
_MAX_SCRIPT_SETS_TRIED = 6
# A class is sampled at each power of two, from this page count on.
_FIRST_SAMPLE = {ContentLevel.SHELL: 8, ContentLevel.THIN: 16, ContentLevel.FULL: 32}
_MIN_ADDED_BYTES = 12
# Regardless of class, a host's skipped pages are sampled whenever their count has grown by this
# number and by this ratio.
_MIN_SAMPLE_GAP = 16
_SAMPLE_GAP_RATIO = 0.25
# The key of the host's count of skipped pages, and of that count at the last sample.
_HOST_KEY = "host"
# The script signature of the class that pools the pages skipped on the evidence of other scripts.
_ANY_SCRIPTS = "*"
# Among this many first pages of a class, a render with a failed request is not counted as a miss.
_INCONCLUSIVE_RENDERS = 4


@dataclass
class _RenderStats:
    """The statistics of one class. They are stored by position, so the field order is a format."""

    page_count: int = 0
    # Since the last gain.
    miss_count: int = 0
    gain_count: int = 0
    # A hash of the content that the last gain added.
    added_content_hash: int = 0
    # Pages that were stored without rendering, and have not been requeued.
    skipped_count: int = 0


class RenderPolicy:
    """Decides whether to render the page with URL `pattern` and unrendered `profile`.

    `host_stats` is part of the host's stored state, and is updated in place.
    """

    def __init__(
        self, host_stats: dict[str, list[int]], pattern: str, profile: PageProfile
    ) -> None:
        self._host_stats = host_stats
        self._profile = profile
        self._level = profile.content_level
        self.page_class = f"{pattern} {self._level.value} {profile.script_signature}"
        pooled_class = f"{pattern} {self._level.value} {_ANY_SCRIPTS}"
        # If every page has different scripts, a class for each would never be sampled.
        is_new = self._level is ContentLevel.FULL and self.page_class not in host_stats
        if is_new and (pooled_class in host_stats or self._has_tried_many_scripts()):
            self.page_class = pooled_class

    @property
    def has_gained(self) -> bool:
        return bool(self._load_stats().gain_count)

    @property
    def must_requeue(self) -> bool:
        """Whether the last render was a gain, so that the class's skipped pages need rendering."""
        stats = self._load_stats()
        return bool(stats.skipped_count and stats.gain_count and not stats.miss_count)

    def mark_requeued(self) -> None:
        stats = self._load_stats()
        stats.skipped_count = 0
        self._save_stats(stats)

    def should_render(self) -> bool:
        """Count the page, and return whether to render it. Call this once for each page."""
        if not self._profile.script_signature:
            return False
        stats = self._load_stats()
        if self._level is ContentLevel.FULL and not stats.page_count and self._is_static_site():
            stats.miss_count = _TRIAL_COUNTS[self._level]
        stats.page_count += 1
        should_render = self._is_on_trial(stats) or self._take_sample(stats)
        stats.skipped_count += not should_render
        self._save_stats(stats)
        return should_render

    def _is_on_trial(self, stats: _RenderStats) -> bool:
        if stats.gain_count:
            return self._level is ContentLevel.SHELL or stats.miss_count < _TRIAL_COUNT_AFTER_GAIN
        return stats.miss_count < _TRIAL_COUNTS[self._level]

    def _take_sample(self, stats: _RenderStats) -> bool:
        """Count a page that would be skipped, and return whether to render it as a sample."""
        count, sampled_at = self._host_stats.get(_HOST_KEY, (0, 0))
        count += 1
        is_sample = count - sampled_at >= max(_MIN_SAMPLE_GAP, sampled_at * _SAMPLE_GAP_RATIO) or (
            stats.page_count >= _FIRST_SAMPLE[self._level] and stats.page_count.bit_count() == 1
        )
        host_counts = [count, count if is_sample else sampled_at]
        put_bounded(self._host_stats, _HOST_KEY, host_counts, _MAX_PAGE_CLASSES)
        return is_sample

    def record_render(self, rendered: PageProfile, *, has_failed_request: bool = False) -> bool:
        """Update the statistics with the `rendered` page, and return whether it has more content.

        Content that is added to every page, such as a menu or a cookie notice, is not a gain.
        """
        stats = self._load_stats()
        words = rendered.words - self._profile.words
        links = {
            href
            for href in rendered.hrefs - self._profile.hrefs
            if not href.startswith("#") or href.startswith(("#/", "#!"))
        }
        is_shell = self._level is ContentLevel.SHELL
        min_bytes = 1 if is_shell else _MIN_ADDED_BYTES
        has_more = bool(links) or len("".join(words).encode()) >= min_bytes
        content_hash = xxh32_intdigest(" ".join(sorted(words | links)).encode(errors="replace"))
        earlier_hashes = {other.added_content_hash for other in self._load_all_stats().values()}
        if has_more and (is_shell or content_hash not in earlier_hashes):
            stats.miss_count = 0
            stats.gain_count += 1
            stats.added_content_hash = content_hash
        elif has_more and stats.gain_count <= 1:
            # The only gain so far was probably this same boilerplate.
            stats.miss_count += _TRIAL_COUNT_AFTER_GAIN // 2
        elif has_more or not has_failed_request or stats.page_count > _INCONCLUSIVE_RENDERS:
            stats.miss_count += 1
        self._save_stats(stats)
        return has_more

    def record_failure(self) -> None:
        """Count a failed render as a miss, unless the page is a shell and so needs rendering."""
        stats = self._load_stats()
        stats.miss_count += self._level is not ContentLevel.SHELL
        self._save_stats(stats)

    def _is_static_site(self) -> bool:
        """Return whether the host's other classes show that this one needs no rendering."""
        miss_counts = [
            stats.miss_count
            for page_class, stats in self._load_all_stats().items()
            if page_class.endswith(self._profile.script_signature)
        ]
        return self.page_class.endswith(_ANY_SCRIPTS) or (bool(miss_counts) and all(miss_counts))

    def _has_tried_many_scripts(self) -> bool:
        """Return whether many sets of scripts, other than this page's, have all had a miss."""
        all_stats = self._load_all_stats()
        signatures = {page_class.rpartition(" ")[2] for page_class in all_stats}
        return (
            len(signatures) >= _MAX_SCRIPT_SETS_TRIED
            and self._profile.script_signature not in signatures
            and all(stats.miss_count for stats in all_stats.values())
        )

    def _load_all_stats(self) -> dict[str, _RenderStats]:
        rows = self._host_stats.items()
        return {key: _RenderStats(*row) for key, row in rows if key != _HOST_KEY}

    def _load_stats(self) -> _RenderStats:
        return _RenderStats(*self._host_stats.get(self.page_class, ()))

    def _save_stats(self, stats: _RenderStats) -> None:
        put_bounded(self._host_stats, self.page_class, [*astuple(stats)], _MAX_PAGE_CLASSES)
