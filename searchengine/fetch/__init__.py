"""The HTTP client, with DNS, TLS, cookies, the address guard and robots.txt rules."""
