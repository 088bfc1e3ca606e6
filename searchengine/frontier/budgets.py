"""The budgets that have rejected links, saved in the job metadata for the log and for `status`."""

from collections.abc import Iterable
from typing import NamedTuple

import orjson

from searchengine.frontier.admission import MAX_EXHAUSTED_BUDGETS
from searchengine.frontier.contract import Entry, FrontierView
from searchengine.frontier.job_config import JobConfig
from searchengine.urls.normalization import get_domain
from searchengine.urls.rules import Rule

_METADATA_KEY = "exhausted budgets"
_SETTING_BY_RULE = {
    "host_budget": "HOST_BUDGET",
    "domain_budget": "DOMAIN_BUDGET",
    "subdomains": "SUBDOMAIN_BUDGET",
}


class ExhaustedBudget(NamedTuple):
    """Records that the budget `rule` has rejected a link to `host`."""

    rule: Rule
    host: str

    @property
    def subject(self) -> str:
        """The host or domain that the budget limits."""
        return self.host if self.rule == "host_budget" else get_domain(self.host)

    def format_warning(self) -> str:
        """Return a message that says what is skipped, and which setting would fetch it."""
        setting = _SETTING_BY_RULE[self.rule]
        skipped = "subdomains" if self.rule == "subdomains" else "URLs"
        return (
            f"{setting} is reached, so new {skipped} are skipped."
            f" To fetch them, run the crawl again with a higher {setting}, or 0 for no limit"
        )


def _load_budgets(view: FrontierView) -> list[ExhaustedBudget]:
    stored = view.get_metadata(_METADATA_KEY).get(_METADATA_KEY, "[]")
    return [ExhaustedBudget(*row) for row in orjson.loads(stored)]


def save_exhausted_budgets(view: FrontierView, budgets: Iterable[ExhaustedBudget]) -> None:
    """Add `budgets` to the job metadata, which keeps the latest `MAX_EXHAUSTED_BUDGETS`."""
    rows = {
        (budget.rule, budget.subject): list(budget) for budget in (*_load_budgets(view), *budgets)
    }
    latest_rows = list(rows.values())[-MAX_EXHAUSTED_BUDGETS:]
    view.set_metadata({_METADATA_KEY: orjson.dumps(latest_rows).decode()})


def read_exhausted_budgets(view: FrontierView) -> list[ExhaustedBudget]:
    """Return the saved budgets that would still reject a link under the job's configuration."""
    budgets = _load_budgets(view)
    job_config = JobConfig.load(view) if budgets else None
    if not job_config:
        return []
    admission = job_config.build_admission_policy()
    return [
        budget
        for budget in budgets
        if admission.find_rejection_rule(view, Entry(0, f"http://{budget.host}/", budget.host))
        == budget.rule
    ]
