"""The Bloom filter of the URLs that a job has seen."""
