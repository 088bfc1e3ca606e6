"""Query parsing, ranking, snippets and suggestions."""
