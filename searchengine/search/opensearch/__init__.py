"""An inverted index in an OpenSearch cluster, which several machines can share."""
