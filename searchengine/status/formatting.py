"""Human-readable quantities, and a description of each rule that can reject a URL."""

RULE_DESCRIPTIONS = {
    "scheme": "it is not an http or https URL",
    "invalid": "it is not a valid URL",
    "length": "it is longer than URLLENGTH_LIMIT",
    "suffix": "its suffix names a file that is not a page",
    "document": "it is a document, and DOCUMENTS_ENABLED is off",
    "deny": "it matches the job's deny pattern",
    "allow": "it does not match the job's allow pattern",
    "scope": "its host is outside the job's scope",
    "depth": "it is deeper than DEPTH_LIMIT",
    "action": "it would sign out, delete or have another side effect",
    "soft_404": "its response is the site's not-found page",
    "robots": "the site's robots.txt disallows it",
    "nofollow": "the link or its page says nofollow",
    "noindex": "the page asks not to be indexed",
    "content_type": "its response is not HTML",
    "binary": "its response is not text",
    "removed": "it was deleted from the corpus by the remove command",
    "no_content": "its response is empty or partial",
    "guess": "it appears only in a script, and its host has no attempts left for such URLs",
    "shell": "the page is an empty shell, which a script fills",
    "sign_in": "it asks for a password, although the crawl is signed in",
    "links_per_page": "its page has more than MAX_LINKS_PER_PAGE links",
    "urls_per_listing": "its sitemap or feed lists too many URLs",
    "listing_depth": "sitemaps are nested too deep",
    "host_budget": "its host has exhausted HOST_BUDGET",
    "domain_budget": "its domain has exhausted DOMAIN_BUDGET",
}
TRAP_RULE_DESCRIPTIONS = {
    "path_depth": "its path has too many segments",
    "repeated_segments": "its path repeats a segment",
    "parameters": "its query has too many parameters, or repeats one",
    "calendar": "it is a calendar page, far from any real date, with no new content",
    "query_combinations": "other combinations of its parameters brought nothing new",
    "no_yield": "the URLs of its pattern brought nothing new",
    "endless_chain": "it is more than MAX_LINK_CHAIN links from a seed",
    "subdomains": "its domain has exhausted SUBDOMAIN_BUDGET",
}


def describe_rule(rule: str) -> str:
    return RULE_DESCRIPTIONS.get(rule) or TRAP_RULE_DESCRIPTIONS.get(rule, "")


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    if 0 < seconds < 0.1:
        return f"{seconds * 1000:.2g} ms" if seconds >= 0.0001 else "under 0.1 ms"
    return f"{round(seconds, 1 if seconds < 10 else None):g} s"


def format_probability(probability: float) -> str:
    return f"1 in {1 / probability:,.0f}" if probability > 1e-12 else "under 1 in a trillion"


def format_size(byte_count: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if byte_count >= 1 << power:
            return f"{byte_count / (1 << power):,.1f} {unit}"
    return f"{byte_count:.0f} B"
