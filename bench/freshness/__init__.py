"""How fast a continuous crawl finds new pages: in a simulated `month`, and `live` on loopback."""


def main(argv):
    from bench.freshness import month

    return month.main(argv)
