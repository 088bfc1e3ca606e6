"""Text analysis, indexing and queries. The crawler does not depend on this package."""
