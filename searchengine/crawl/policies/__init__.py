"""The policies that decide, from what they learn about a host, how its URLs are handled."""
