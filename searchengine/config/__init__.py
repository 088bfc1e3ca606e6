"""Read and validate settings, spider arguments and searchengine.toml."""
