"""Third-party crawlers and other baselines, configured to do the same work as searchengine."""
