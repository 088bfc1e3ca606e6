"""URL normalization, link rules, spider-trap patterns, and parsing of URLs from user input."""
