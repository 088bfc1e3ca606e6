"""`python -m bench.text.train DIRECTORY`: train the main-text classifier and write its weights.

DIRECTORY contains labelled pages, as for `bench.text.pages`. The held-out sites are not used.
"""

import random
import sys
from collections import Counter
from html import escape
from itertools import compress, groupby
from pathlib import Path

import numpy as np

from bench.text.labelled import read_labelled_pages, split_words
from searchengine.extract import classifier
from searchengine.extract.blocks import PageLayout
from searchengine.extract.dom import parse_html
from searchengine.extract.element_flags import FLAGS, combine_flags
from searchengine.extract.metadata import PageMetadata

ENSEMBLE_SIZE = 3
HIDDEN_UNITS = 16
STEP_COUNT = 5000
BATCH_SIZE = 256
DROPOUT_RATE = 0.15
WEIGHT_DECAY = 1.0
LEARNING_RATE = 3e-3
# Sample weights. The data set has few Chinese pages.
CHINESE_PAGE_WEIGHT = 3
AUGMENTED_PAGE_WEIGHT = 0.5
_NGRAM_LENGTH = 4
_CLASS_NAME_FLAGS = combine_flags(" ".join(name for name in FLAGS if name.startswith(".")))
_LANDMARK_FLAGS = combine_flags("nav header footer aside main article section figure")


def label_blocks(blocks, expected_text):
    """Return each block's label and word count. A label is the share of words in `expected_text`.

    The longest runs of matching n-grams are assigned first, so a table of contents is not mistaken
    for the headings that it repeats.
    """
    block_words = [split_words(block.text.lower()) for block in blocks]
    expected_words = split_words(expected_text.lower())
    page_words = [word for words in block_words for word in words]
    remaining_ngrams = Counter(_build_ngrams(expected_words))
    page_ngrams = _build_ngrams(page_words)
    groups = groupby(range(len(page_ngrams)), lambda index: page_ngrams[index] in remaining_ngrams)
    runs = [[*indexes] for is_expected, indexes in groups if is_expected]
    is_matched = np.zeros(len(page_words))
    for run in sorted(runs, key=len, reverse=True):
        for index in run:
            if remaining_ngrams[page_ngrams[index]] > 0:
                remaining_ngrams[page_ngrams[index]] -= 1
                is_matched[index : index + _NGRAM_LENGTH] = 1
    word_counts = np.array([*map(len, block_words)])
    block_ends = word_counts.cumsum()
    prefix_sums = np.r_[0, is_matched.cumsum()]
    labels = (prefix_sums[block_ends] - prefix_sums[block_ends - word_counts]) / word_counts.clip(1)
    # A block that is too short for an n-gram can still equal a whole line of the expected text.
    unmatched_words = Counter(expected_words) - Counter(compress(page_words, is_matched))
    expected_lines = {tuple(split_words(line.lower())) for line in expected_text.splitlines()}
    for index, words in enumerate(block_words):
        if not words:
            labels[index] = labels[index - 1]
        elif (
            labels[index] < 0.5
            and tuple(words) in expected_lines
            and all(unmatched_words[word] > 0 for word in words)
        ):
            labels[index] = 1
            unmatched_words.subtract(words)
    return labels, word_counts


def _build_ngrams(words):
    return list(zip(*(words[start:] for start in range(_NGRAM_LENGTH)), strict=False))


def augment_page(page, labels, word_counts, rng, *, is_small):
    """Return the features, labels and word counts of a randomly simplified variant of `page`.

    The variant may lack metadata, class names, semantic tags and the end of its article. With
    `is_small`, the article is always shortened, and the other blocks may be thinned out too.
    """
    document = parse_html(page.body)
    metadata = PageMetadata(document)
    layout = PageLayout(document)
    if rng.random() < 0.6:
        metadata = PageMetadata(parse_html(f"<title>{escape(metadata.title)}</title>".encode()))
    cleared_flags = _CLASS_NAME_FLAGS * (rng.random() < 0.55)
    cleared_flags |= _LANDMARK_FLAGS * (rng.random() < 0.5)
    cleared_flags |= 0 if is_small else rng.getrandbits(len(FLAGS)) & _CLASS_NAME_FLAGS
    mask = np.ones(len(labels), bool)
    paragraph_indexes = np.flatnonzero((labels > 0.5) & (word_counts > 12))
    if len(paragraph_indexes) and (is_small or rng.random() < 0.4):
        last_retained = paragraph_indexes[min(len(paragraph_indexes) - 1, rng.randint(0, 6))]
        mask[last_retained + 1 : paragraph_indexes[-1] + 1] = False
    if is_small:
        retention_rate = rng.choice([0, 0.03, 0.1, 0.3, 1, 1, 1])
        mask &= (labels > 0.5) | np.array([rng.random() < retention_rate for _ in labels])
    new_indexes = np.r_[0, mask.cumsum()].tolist()
    for container in layout.containers:
        container.start = new_indexes[container.start]
        container.end = new_indexes[container.end]
        container.flags &= ~cleared_flags
        container.inherited_flags &= ~cleared_flags
    layout.blocks = list(compress(layout.blocks, mask))
    return classifier.compute_features(layout, metadata).matrix, labels[mask], word_counts[mask]


def iter_examples(page):
    """Yield the features, labels and sample weights of `page` and of two augmented variants.

    The weights are normalized, so that a page's influence does not depend on its size.
    """
    document = parse_html(page.body)
    metadata = PageMetadata(document)
    layout = PageLayout(document)
    if not layout.blocks:
        return
    labels, word_counts = label_blocks(layout.blocks, page.text)
    if not 2 * (labels * word_counts).sum() > len(split_words(page.text)) > 0:
        return  # Most of the expected text is not in the HTML.
    rng = random.Random(len(page.body))
    variants = [
        (classifier.compute_features(layout, metadata).matrix, labels, word_counts),
        augment_page(page, labels, word_counts, rng, is_small=False),
        augment_page(page, labels, word_counts, rng, is_small=True),
    ]
    variant_weights = 1, AUGMENTED_PAGE_WEIGHT, AUGMENTED_PAGE_WEIGHT
    language_weight = CHINESE_PAGE_WEIGHT if page.is_chinese else 1
    for (features, labels, word_counts), weight in zip(variants, variant_weights, strict=True):
        totals = np.where(labels > 0.5, (labels * word_counts).sum(), word_counts.sum()) + 30
        yield features, labels, language_weight * weight * (word_counts + 2) / totals


def train_ensemble(features, labels, sample_weights):
    """Train several networks, and merge them into one that averages their logits.

    The accuracy of a single network depends heavily on its seed.
    """
    networks = [
        _train_network(features, labels, sample_weights, seed) for seed in range(ENSEMBLE_SIZE)
    ]
    hidden_weights, hidden_biases, output_weights, output_biases = zip(*networks, strict=True)
    arrays = (
        np.hstack(hidden_weights),
        np.hstack(hidden_biases),
        np.hstack(output_weights) / ENSEMBLE_SIZE,
        np.mean(output_biases, 0),
    )
    return classifier.Network(*(array.astype(np.float32) for array in arrays))


def _train_network(features, labels, sample_weights, seed):
    """Train one network by AdamW on the log loss, with dropout on the inputs."""
    rng = np.random.default_rng(seed)
    row_count, feature_count = features.shape
    mean = features.mean(0)
    deviation = features.std(0) + 0.1
    hidden_weights = rng.normal(0, 0.5 / feature_count**0.5, (feature_count, HIDDEN_UNITS))
    hidden_bias = np.zeros(HIDDEN_UNITS)
    output_weights = rng.normal(0, 0.1, HIDDEN_UNITS)
    output_bias = np.zeros(1)
    optimizer_states = [
        (parameter, np.zeros_like(parameter), np.zeros_like(parameter))
        for parameter in (hidden_weights, hidden_bias, output_weights, output_bias)
    ]
    batches = rng.choice(
        row_count, (STEP_COUNT, BATCH_SIZE), p=sample_weights / sample_weights.sum()
    )
    for step, rows in enumerate(batches):
        dropout_mask = rng.random((BATCH_SIZE, feature_count)) > DROPOUT_RATE
        inputs = (features[rows] - mean) / deviation * dropout_mask
        inputs /= 1 - DROPOUT_RATE
        activations = np.maximum(inputs @ hidden_weights + hidden_bias, 0)
        probabilities = 1 / (1 + np.exp(-(activations @ output_weights + output_bias)))
        output_error = (probabilities - labels[rows]) / BATCH_SIZE
        hidden_error = np.outer(output_error, output_weights) * (activations > 0)
        gradients = (
            inputs.T @ hidden_error,
            hidden_error.sum(0),
            activations.T @ output_error,
            output_error.sum(),
        )
        learning_rate = LEARNING_RATE * (1 - step / STEP_COUNT)
        for (parameter, momentum, variance), gradient in zip(
            optimizer_states, gradients, strict=True
        ):
            momentum += 0.1 * (gradient - momentum)
            variance += 0.01 * (gradient**2 - variance)
            scale = np.sqrt(variance / (1 - 0.99 ** (step + 1))) + 1e-8
            parameter -= learning_rate * (momentum / scale + WEIGHT_DECAY * parameter)
    # The hidden layer absorbs the standardization of the inputs.
    return classifier.Network(
        hidden_weights / deviation[:, None],
        hidden_bias - (mean / deviation) @ hidden_weights,
        output_weights,
        output_bias,
    )


def main(directory):
    pages = (page for page in read_labelled_pages(directory) if not page.is_held_out)
    columns = zip(*(example for page in pages for example in iter_examples(page)), strict=True)
    network = train_ensemble(*map(np.concatenate, columns))
    path = Path(classifier.__file__).with_name(classifier.WEIGHTS_FILE)
    np.savez(path, **classifier.NETWORK_KEYS.encode(network))


if __name__ == "__main__":
    main(sys.argv[1])
