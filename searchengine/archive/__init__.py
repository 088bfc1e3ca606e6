"""Write the HTTP requests and responses of a crawl to WARC files."""
