"""Converts PDF, Office, text and Markdown files to HTML pages."""
