"""Benchmarks of text extraction, on labelled pages, real sites and documents."""


def main(argv):
    from bench.text import documents, pages, sites

    return pages.main(argv) | sites.main([]) | documents.main([])
