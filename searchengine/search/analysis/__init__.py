"""Text analysis: normalization, term extraction and near-duplicate fingerprints."""
