"""The main-text classifier: a feature vector for each text block, and a small neural network.

`classifier.npz` holds the network's weights, which `python -m bench.text.train` generates. They
depend on the features and their order, so any change to either requires retraining. Each
`_compute_*_features` function returns arrays with a row for each feature and a column for each
block.
"""

from collections import Counter
from functools import cache
from importlib.resources import files
from string import ascii_uppercase, digits
from typing import Any, NamedTuple

import numpy as np
from ahocorasick_rs import AhoCorasick, Implementation
from numpy.typing import NDArray

from searchengine.extract.blocks import CELL_BREAK, LINE_BREAK, PageLayout, TextBlock
from searchengine.extract.element_flags import FLAGS, H1_FLAG, HEADING_FLAGS, combine_flags
from searchengine.extract.metadata import PageMetadata
from searchengine.extract.titles import split_title
from searchengine.system.key_map import KeyMap

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.intp]

# Phrases that are typical of boilerplate. The groups are: legal notices, sign-up forms, related
# pages, comments, sharing, calls to action, bylines and advertisements.
_KEYWORD_GROUPS = (
    "©|copyright|rights reserved|privacy policy|terms of|cookie"
    "|版权|版權|icp|公网安备|免责|免責|声明|聲明|转载|轉載|侵权|许可证",
    "subscribe|newsletter|sign up|sign in|log in|login|register"
    "|登录|登入|注册|註冊|订阅|訂閱|扫码|扫一扫|二维码|公众号",
    "related|you may also|you might|recommended|more from|read next|popular|recent|latest"
    "|most read|trending|热榜|热点|热搜|热文"
    "|next post|previous|相关|相關|推荐|推薦|热门|熱門|排行|上一篇|下一篇|猜你|你可能|最新|延伸",
    "comment|reply|replies|评论|評論|回复|回覆|跟帖|留言|举报|发表于",
    "share|facebook|twitter|linkedin|分享|收藏|打印|关闭|点赞|字号|字体",
    "read more|learn more|view all|see all|click|contact us|更多|点击|详情|联系我们|返回",
    "posted|published|updated|written by|min read| ago|about the author"
    "|作者|来源|编辑|责编|发布|时间|來源|編輯",
    "advertisement|sponsored|广告|廣告|推广",
)
_KEYWORD_GROUP_INDEXES = np.array(
    [index for index, group in enumerate(_KEYWORD_GROUPS) for _ in group.split("|")]
)
_KEYWORD_MATCHER = AhoCorasick(
    "|".join(_KEYWORD_GROUPS).split("|"), implementation=Implementation.DFA
)
_MAX_KEYWORD_TEXT_LENGTH = 300
_DESCRIPTION_PREFIX_LENGTH = 16
_MIN_LEAD_PROSE_SCORE = 40
# Each group of JSON-LD and Open Graph types is one feature.
_PAGE_TYPE_GROUPS = (
    ("Article", "BlogPosting"),
    ("Product",),
    ("ForumPosting", "QAPage"),
    ("ItemList", "CollectionPage"),
)
_BOILERPLATE_FLAGS = combine_flags("nav footer aside dialog .comment .footer .popup .related")
# The members of the character classes 1 to 7. Class 8 is CJK, and class 0 is everything else.
_CHARACTER_CLASSES = (".!?。！？", ",;，；、", ":：", digits, "|»›>·•/", "$€£¥%", ascii_uppercase)
_PERIOD_CLASS, _COMMA_CLASS, _COLON_CLASS = range(1, 4)
_CJK_CLASS = len(_CHARACTER_CLASSES) + 1
# A block's context includes its smallest ancestor with at least each of these numbers of blocks,
# and a window of each of these sizes on either side of it.
_ANCESTOR_SIZES = (2, 5, 15, 50)
_WINDOW_SIZES = (1, 3, 10)
_MAX_ANCESTORS = 40

WEIGHTS_FILE = "classifier.npz"
# A teaser needs a much higher probability to be selected. The training data has too few short
# articles for the network to learn that.
_TEASER_EXPONENT = 8
# For a larger matrix product, BLAS starts threads that cost more than they save.
_BATCH_ROWS = 16


class BlockFeatures(NamedTuple):
    # A row for each block, and a column for each feature.
    matrix: Floats
    # The block that is most similar to the page's title.
    headline_index: int
    # A teaser is a link that follows the article's container and a heading such as "Related".
    is_teaser: NDArray[np.bool]


class _Spans(NamedTuple):
    """Half-open ranges of block indexes. `start` and `end` have the same shape."""

    start: Integers
    end: Integers

    def sum_values(self, values: Floats) -> Floats:
        """Sum `values` over each span. The last axis of `values` has an entry for each block."""
        totals = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
        values.cumsum(-1, out=totals[..., 1:])
        return totals.take(self.end, -1) - totals.take(self.start, -1)


class _ContainerTree:
    """A layout's containers as arrays, for vectorized queries about the ancestors of all blocks.

    Containers are identified by their indexes. The body has index 0.
    """

    def __init__(self, layout: PageLayout) -> None:
        containers = layout.containers
        self.spans = _Spans(
            np.array([container.start for container in containers]),
            np.array([container.end for container in containers]),
        )
        self._parents = np.array(
            [(container.parent or container).index for container in containers]
        )
        self._flags = np.array([container.flags for container in containers], "<u8")
        self._inherited_flags = np.array(
            [block.container.inherited_flags for block in layout.blocks], np.uint64
        )
        levels = [np.array([block.container.index for block in layout.blocks])]
        while levels[-1].any() and len(levels) < _MAX_ANCESTORS:
            levels.append(self._parents[levels[-1]])
        # A row for each block: its container, that container's parent, and so on up to the body.
        self._ancestors = np.array([*levels, np.zeros_like(levels[0])]).T
        self._ancestor_spans = _Spans(
            self.spans.start[self._ancestors], self.spans.end[self._ancestors]
        )
        self._ancestor_sizes = self._ancestor_spans.end - self._ancestor_spans.start

    def match_flags(self, flags: int) -> NDArray[np.bool]:
        """Return, for each block, whether one of its ancestors has any of `flags`."""
        return self._inherited_flags & np.uint64(flags) > 0

    def _find_nearest_ancestors(self, is_match: NDArray[np.bool]) -> Integers:
        """Return each block's nearest ancestor for which `is_match` holds, or else the body."""
        is_match[..., -1] = True
        nearest: Integers = self._ancestors[np.arange(len(self._ancestors)), is_match.argmax(-1)]
        return nearest

    def find_main_container(self, prose_share: Floats) -> int:
        """Return the container with the most `prose_share` in its children and grandchildren."""
        sizes = self.spans.end - self.spans.start
        parents = self._find_nearest_ancestors(self._ancestor_sizes > 1)
        grandparents = self._find_nearest_ancestors(self._ancestor_sizes > sizes[parents, None])
        scores = np.bincount(parents, prose_share, len(sizes))
        return int((scores + np.bincount(grandparents, prose_share / 2, len(sizes))).argmax())

    def compute_context_spans(self, reference_spans: list[tuple[int, int]]) -> _Spans:
        """Return the spans around each block, with a column for each block.

        The rows are the block's ancestor for each of `_ANCESTOR_SIZES`, its nearest common ancestor
        with each of `reference_spans`, the windows before it, and the windows after it.
        """
        starts, ends = self._ancestor_spans
        reference_starts, reference_ends = np.array(reference_spans).T[..., None, None]
        is_large = self._ancestor_sizes >= np.array(_ANCESTOR_SIZES)[:, None, None]
        is_common = (starts <= reference_starts) & (ends >= reference_ends)
        ancestors = self._find_nearest_ancestors(np.vstack([is_large, is_common]))
        block_count = len(self._ancestors)
        windows = np.array([*_WINDOW_SIZES, block_count])[:, None]
        indexes = np.arange(block_count)[None].repeat(len(windows), 0)
        return _Spans(
            np.vstack([self.spans.start[ancestors], np.maximum(indexes - windows, 0), indexes + 1]),
            np.vstack(
                [self.spans.end[ancestors], indexes, np.minimum(indexes + 1 + windows, block_count)]
            ),
        )

    def compute_flag_features(self, container_shares: Floats) -> Floats:
        """Return two rows for each flag, from the prose shares of the ancestors that have the flag.

        They are one minus the smallest share, and the largest share. These tell a sidebar from a
        `has-sidebar` wrapper around the whole page.
        """
        flag_bits = np.unpackbits(
            self._flags.view(np.uint8).reshape(-1, 8), 1, len(FLAGS), "little"
        )
        shares = (255 * container_shares[:, None]).astype(np.uint8)
        maxima = np.hstack([flag_bits * ~shares, flag_bits * shares])
        # Pointer jumping: each step doubles the number of ancestors that a maximum covers.
        ancestors = self._parents
        while ancestors.any():
            maxima = np.maximum(maxima, maxima.take(ancestors, 0))
            ancestors = ancestors[ancestors]
        rows: Floats = maxima.take(self._ancestors[:, 0], 0).T * np.float32(1 / 255)
        return rows


class _TextStats:
    """Statistics of each block's text, as arrays with a column for each block."""

    def __init__(self, blocks: list[TextBlock], tree: _ContainerTree) -> None:
        self.texts = [block.text for block in blocks]
        self.indexes = np.arange(len(blocks))
        lengths = np.array([*map(len, self.texts)])
        self.class_counts, self.last_class = _count_character_classes(self.texts, lengths)
        # The approximate length that the text would have in English.
        self.size = lengths + 1.5 * self.class_counts[_CJK_CLASS]
        self.local_link_density = np.minimum(
            [block.local_link_text_length for block in blocks] / lengths, 1
        )
        self.link_density = np.minimum(
            [block.link_text_length for block in blocks] / lengths + self.local_link_density, 1
        )
        self.is_heading = tree.match_flags(HEADING_FLAGS)
        self.keywords = _match_keywords(self.texts)
        # Two rows: whether the block is a label such as "Related", and one such as "Comments".
        self.section_labels = self.keywords[2:4] * (self.size < 40)
        # The size, discounted for links, shortness, missing punctuation and boilerplate containers.
        self.prose_score = (
            self.size
            * (1 - self.link_density)
            * ((self.size - 20) / 80).clip(0.05, 1)
            * np.where(self.class_counts[_PERIOD_CLASS] + self.class_counts[_COMMA_CLASS], 1, 0.4)
            * (1 - 0.7 * tree.match_flags(_BOILERPLATE_FLAGS))
        )
        self.prose_share = self.prose_score / (self.prose_score.sum() + 1)


def compute_features(layout: PageLayout, metadata: PageMetadata) -> BlockFeatures:
    """Return the features of the blocks in `layout`, which must have at least one block."""
    blocks = layout.blocks
    tree = _ContainerTree(layout)
    stats = _TextStats(blocks, tree)
    title_similarity = _compute_title_similarity(stats.texts, metadata.title)
    prominence = 0.3 * stats.is_heading + 0.4 * tree.match_flags(H1_FLAG) - stats.link_density / 2
    headline_index = int((title_similarity + prominence).argmax())
    container_shares = tree.spans.sum_values(stats.prose_share)
    main_container = layout.containers[tree.find_main_container(stats.prose_share)]
    main_span = main_container.start, main_container.end
    page_features = [
        *(metadata.has_type(*types) for types in _PAGE_TYPE_GROUPS),
        container_shares[main_container.index],
        np.log1p(stats.prose_score.sum()) / 8,
        np.log(len(blocks)) / 5,
        stats.size @ stats.link_density / stats.size.sum(),
    ]
    lead_features, is_teaser = _compute_lead_features(
        blocks, stats, headline_index, metadata.get_meta_value("description", "og:description")
    )
    rows = [
        *_compute_text_features(blocks, stats),
        title_similarity[None],
        *_compute_position_features(stats, headline_index, *main_span),
        lead_features,
        *_compute_context_features(tree, stats, [(headline_index, headline_index + 1), main_span]),
        np.array(page_features)[:, None].repeat(len(blocks), 1),
        tree.compute_flag_features(container_shares),
    ]
    return BlockFeatures(np.concatenate(rows, dtype=np.float32).T, headline_index, is_teaser)


def _compute_text_features(blocks: list[TextBlock], stats: _TextStats) -> list[Floats]:
    break_levels = np.array([block.break_level for block in blocks])
    basic_features = np.array(
        [
            np.log(stats.size) / 4,
            np.minimum(stats.size / 100, 2),
            stats.link_density,
            stats.local_link_density,
            np.log1p([block.link_count for block in blocks]),
            stats.last_class == _PERIOD_CLASS,
            stats.last_class == _COLON_CLASS,
            break_levels == CELL_BREAK,
            break_levels == LINE_BREAK,
            stats.is_heading,
        ]
    )
    occurrence_counts = Counter(stats.texts)
    return [
        basic_features,
        basic_features.take(stats.indexes - 1, 1),
        basic_features.take(stats.indexes + 1, 1, mode="wrap"),
        np.log1p(stats.class_counts[_PERIOD_CLASS:_COLON_CLASS]),
        np.minimum(3 * stats.class_counts[_COLON_CLASS:_CJK_CLASS] / stats.size, 1),
        stats.keywords,
        np.minimum(np.log([[occurrence_counts[text] for text in stats.texts]]), 3),
        np.sqrt(stats.prose_share[None]),
    ]


def _compute_position_features(
    stats: _TextStats, headline_index: int, main_start: int, main_end: int
) -> list[Floats]:
    indexes = stats.indexes
    preceding_share = stats.prose_share.cumsum() - stats.prose_share
    distance_from_main = np.maximum(np.maximum(main_start - indexes, indexes - main_end + 1), 0)
    rows = [
        preceding_share,
        indexes / len(indexes),
        indexes == headline_index,
        indexes > headline_index,
        preceding_share - preceding_share[headline_index],
        np.log1p(abs(indexes - headline_index)) / 4,
        distance_from_main == 0,
        indexes >= main_end,
        np.log1p(distance_from_main) / 4,
    ]
    # The last two rows are the share of the prose that precedes the latest section labels.
    return [np.array(rows), np.maximum.accumulate(stats.section_labels * preceding_share, 1)]


def _compute_lead_features(
    blocks: list[TextBlock], stats: _TextStats, headline_index: int, description: str
) -> tuple[Floats, NDArray[np.bool]]:
    """Return each block's position relative to the lead paragraph, and whether it is a teaser.

    The lead is the paragraph that `description` quotes, or else the first one after the headline.
    These features locate a short article that is only a small share of its page's prose.
    """
    indexes = stats.indexes
    prefix = description[:_DESCRIPTION_PREFIX_LENGTH]
    is_prose = (indexes > headline_index) & (stats.prose_score > _MIN_LEAD_PROSE_SCORE)
    quoted_indexes = (
        index
        for index in np.flatnonzero(is_prose)
        if len(prefix) == _DESCRIPTION_PREFIX_LENGTH and prefix in stats.texts[index]
    )
    lead_index = next(quoted_indexes, 0) or is_prose.argmax() or headline_index
    lead_parent = common_ancestor = blocks[lead_index].container
    while lead_parent.parent and lead_parent.end - lead_parent.start == 1:
        lead_parent = lead_parent.parent
    while common_ancestor.parent and common_ancestor.start > headline_index:
        common_ancestor = common_ancestor.parent
    article = blocks[headline_index].container
    while article.parent and not article.flags & FLAGS["article"]:
        article = article.parent
    is_inside = [
        (container.start <= indexes) & (indexes < container.end)
        for container in (lead_parent, common_ancestor, article)
    ]
    is_after_label = np.maximum.accumulate(stats.section_labels * (indexes > lead_index), 1)
    rows = [
        *is_inside,
        *is_after_label,
        *(is_after_label * ~is_inside[1]),
        indexes == lead_index,
        (indexes > headline_index) & (indexes < lead_index),
    ]
    is_related_heading = (
        (stats.section_labels[0] > 0)
        & (stats.size < 30)
        & (stats.link_density < 0.5)
        & (indexes >= common_ancestor.end)
    )
    is_teaser = (
        np.logical_or.accumulate(is_related_heading)
        & (is_related_heading | (stats.link_density > 0.5))
        & (lead_index > headline_index)
    )
    return np.array(rows), is_teaser


def _compute_context_features(
    tree: _ContainerTree, stats: _TextStats, reference_spans: list[tuple[int, int]]
) -> list[Floats]:
    spans = tree.compute_context_spans(reference_spans)
    indicators = stats.is_heading, stats.keywords.max(0), stats.last_class == _PERIOD_CLASS
    sizes, link_sizes, prose_shares, *indicator_sums = spans.sum_values(
        np.array([stats.size, stats.size * stats.link_density, stats.prose_share, *indicators])
    )
    block_counts = np.maximum(spans.end - spans.start, 1)
    ancestor_count = len(_ANCESTOR_SIZES)
    return [
        np.log1p(sizes / block_counts) / 4,
        link_sizes / (sizes + 1),
        np.sqrt(prose_shares),
        *(sums / block_counts for sums in indicator_sums),
        np.log(block_counts[: ancestor_count + len(reference_spans)]) / 4,
        (stats.indexes - spans.start[:ancestor_count]) / block_counts[:ancestor_count],
    ]


@cache
def _build_class_table() -> Integers:
    table = np.zeros(0x10000, np.intp)
    for character_class, characters in enumerate(_CHARACTER_CLASSES, 1):
        table[[*map(ord, characters)]] = character_class
    table[0x3040:0x3100] = table[0x3400:0xA000] = table[0xAC00:0xD7A4] = _CJK_CLASS
    return table


def _count_character_classes(texts: list[str], lengths: Integers) -> tuple[Integers, Integers]:
    """Return the count of each character class in each of `texts`, and each text's last class."""
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "replace"), "<u4")
    classes = _build_class_table().take(code_points, mode="clip")
    class_count = _CJK_CLASS + 1
    bins = np.arange(0, len(texts) * class_count, class_count).repeat(lengths) + classes
    counts = np.bincount(bins, minlength=len(texts) * class_count)
    return counts.reshape(-1, class_count).T, classes[lengths.cumsum() - 1]


def _match_keywords(texts: list[str]) -> Floats:
    """Return a row for each keyword group, with 1 for each short text that has such a keyword."""
    short_texts = [text.lower() if len(text) < _MAX_KEYWORD_TEXT_LENGTH else "" for text in texts]
    rows = np.zeros((len(_KEYWORD_GROUPS), len(texts)))
    if matches := _KEYWORD_MATCHER.find_matches_as_indexes("\n".join(short_texts)):
        keyword_indexes, offsets, _ = np.array(matches).T
        text_ends = np.cumsum([len(text) + 1 for text in short_texts])
        rows[_KEYWORD_GROUP_INDEXES[keyword_indexes], text_ends.searchsorted(offsets, "right")] = 1
    return rows


def _compute_title_similarity(texts: list[str], title: str) -> Floats:
    """Return the overlap, from 0 to 1, of each of `texts` with the longest part of `title`."""
    title = title.lower()
    longest_part = max(split_title(title), key=len, default="")
    similarity = np.zeros(len(texts))
    for index, text in enumerate(texts if longest_part else ()):
        if len(text) <= 2 * len(title):
            text = text.lower()
            if text in title:
                similarity[index] = min(1, len(text) / len(longest_part))
            elif longest_part in text:
                similarity[index] = len(longest_part) / len(text)
    return similarity


class Network(NamedTuple):
    """The weights of a network with a ReLU hidden layer and one logistic output."""

    hidden_weights: Floats
    hidden_bias: Floats
    output_weights: Floats
    output_bias: Floats


# The names of the arrays in the weights file.
NETWORK_KEYS = KeyMap(
    Network,
    hidden_weights="hidden",
    hidden_bias="hidden_bias",
    output_weights="output",
    output_bias="output_bias",
)


@cache
def _load_network() -> Network:
    with files(__package__).joinpath(WEIGHTS_FILE).open("rb") as file:
        return NETWORK_KEYS.decode(np.load(file))


def predict_probabilities(features: BlockFeatures) -> Floats:
    network = _load_network()
    products = [
        features.matrix[row : row + _BATCH_ROWS] @ network.hidden_weights
        for row in range(0, len(features.matrix), _BATCH_ROWS)
    ]
    activations = np.maximum(np.vstack(products) + network.hidden_bias, 0)
    logits = (activations * network.output_weights).sum(1) + network.output_bias
    probabilities: Floats = (1 + np.tanh(logits / 2)) / 2
    return np.where(features.is_teaser, probabilities**_TEASER_EXPONENT, probabilities)
