"""Simulates a month of news sites, each with one hub page that lists its latest articles.

The product's revisit policy is compared with a fixed interval and with Nutch's
AdaptiveFetchSchedule, both tuned to make the same number of requests. Only the requests for the
hubs are counted.
"""

import argparse
import sys
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bench.harness.table import Table
from searchengine.defaults import REVISIT_MIN_SECONDS
from searchengine.frontier.schedule import DAY_SECONDS, RevisitPolicy, VisitHistory

MONTH_SECONDS = 30 * DAY_SECONDS
# Distributions of a site's number of articles a day.
RATE_DISTRIBUTIONS = {
    "log-uniform": lambda rng: np.exp(rng.uniform(np.log(1 / 7), np.log(1000))),
    "log-normal": lambda rng: min(rng.lognormal(np.log(8), 1.8), 2000),
}


class Site(NamedTuple):
    publication_times: list[float]
    # The prefix sums of `publication_times`, starting with 0.
    time_sums: list[float]
    # The number of latest articles that the hub lists.
    listed_count: int


class Score(NamedTuple):
    request_count: int
    discovered_count: int
    # Articles that had left the hub's list before its next visit.
    missed_count: int
    # The sum, over discovered articles, of the seconds from publication to discovery.
    total_delay: float

    @property
    def mean_delay(self):
        return self.total_delay / self.discovered_count


def generate_site(rng, rate):
    """Return a site that publishes about `rate` articles a day.

    The rate falls to a tenth at night and is lower on weekends. 3% of the articles start a burst
    of follow-ups.
    """
    times = rng.uniform(0, MONTH_SECONDS, rng.poisson(1.5 * rate * 30))
    local_times = times + rng.uniform(0, 7 * DAY_SECONDS)
    is_nighttime = local_times % DAY_SECONDS < rng.uniform(6, 11) * 3600
    is_weekend = local_times // DAY_SECONDS % 7 > 4
    probabilities = np.where(is_nighttime, 0.1, 1) * np.where(is_weekend, rng.uniform(0.2, 1), 1)
    times = times[rng.random(len(times)) < probabilities]
    burst_starts = times[rng.random(len(times)) < 0.03]
    follow_ups = burst_starts.repeat(rng.geometric(0.12, len(burst_starts)))
    times = np.sort(np.concatenate([times, follow_ups + rng.exponential(1200, len(follow_ups))]))
    times = times[times < MONTH_SECONDS].tolist()
    return Site(times, [0, *accumulate(times)], int(rng.integers(10, 61)))


def simulate_site(site, get_interval):
    """Return the score of visiting `site` at the intervals that `get_interval` returns.

    `get_interval` takes the time, the number of new articles, and the latest one's time. Visits
    continue after the month, without being counted, until every article is discovered or missed.
    """
    times, time_sums, listed_count = site
    now = total_delay = 0
    request_count = seen_count = missed_count = new_count = 0
    while now < MONTH_SECONDS or seen_count < len(times):
        request_count += now < MONTH_SECONDS
        now += get_interval(now, new_count, times[seen_count - 1] if seen_count else 0)
        published_count = bisect_right(times, now, seen_count)
        new_count = min(published_count - seen_count, listed_count)
        missed_count += published_count - seen_count - new_count
        new_time_sum = time_sums[published_count] - time_sums[published_count - new_count]
        total_delay += new_count * now - new_time_sum
        seen_count = published_count
    return Score(request_count, len(times) - missed_count, missed_count, total_delay)


def create_product_schedule(min_interval):
    policy = RevisitPolicy(min_interval)
    history = VisitHistory(is_hub=True, is_seed=True)
    return lambda now, new_count, _: policy.record_success(
        history, 1 + now, changed=new_count > 0, new_link_count=new_count
    )


def create_fixed_schedule(interval):
    return lambda *_: interval


def create_nutch_schedule(increase_rate, *, sync_delta, decrease_rate=0.2, sync_rate=0.3):
    """Return Nutch's documented rule with its defaults, and a first interval of one hour.

    With `sync_delta`, the rule also gets the time of the hub's latest change.
    """
    interval = 3600

    def get_interval(now, new_count, changed_at):
        nonlocal interval
        interval *= 1 - decrease_rate if new_count else 1 + increase_rate
        delta = now - changed_at if sync_delta else 0
        interval = min(max(interval, delta, REVISIT_MIN_SECONDS), 365 * DAY_SECONDS)
        return max(interval - delta * sync_rate, 1)

    return get_interval


def simulate_sites(sites, create_schedule):
    scores = (simulate_site(site, create_schedule()) for site in sites)
    return Score(*map(sum, zip(*scores, strict=True)))


def tune_schedule(sites, create_schedule, parameter, request_count):
    """Return the parameter at which a schedule makes `request_count` requests, and its score.

    The search starts at `parameter`, and assumes that requests are inversely proportional to it.
    """
    for _ in range(12):
        score = simulate_sites(sites, partial(create_schedule, parameter))
        if 1 <= score.request_count / request_count < 1.02:
            break
        parameter *= score.request_count / request_count / 1.005
    return parameter, score


def compare_schedules(sites):
    """Return the score of each schedule on `sites`, by its label."""
    product_score = simulate_sites(sites, partial(create_product_schedule, REVISIT_MIN_SECONDS))
    request_count = product_score.request_count
    interval, fixed_score = tune_schedule(
        sites, create_fixed_schedule, MONTH_SECONDS * len(sites) / request_count, request_count
    )
    increase_rate, nutch_score = tune_schedule(
        sites, partial(create_nutch_schedule, sync_delta=False), 0.01, request_count
    )
    create_default_nutch = partial(create_nutch_schedule, 0.4, sync_delta=True)
    return {
        "searchengine": product_score,
        f"every {interval:.0f} s": fixed_score,
        f"Nutch, inc_rate {increase_rate:.4f}": nutch_score,
        "Nutch, defaults": simulate_sites(sites, create_default_nutch),
    }


def main(argv):
    parser = argparse.ArgumentParser(prog="python -m bench freshness", description=__doc__)
    parser.add_argument("--sites", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument(
        "--rates", nargs="+", choices=RATE_DISTRIBUTIONS, default=list(RATE_DISTRIBUTIONS)
    )
    options = parser.parse_args(argv)
    headings = "Requests", "Mean delay, s", "Ours / this", "Missed"
    table = Table("Rates", "Policy", *headings, label_count=2, label_width=24)
    for name in options.rates:
        rng = np.random.default_rng(options.seed)
        sites = [generate_site(rng, RATE_DISTRIBUTIONS[name](rng)) for _ in range(options.sites)]
        scores = compare_schedules(sites)
        for label, score in scores.items():
            table.print_row(
                name,
                label,
                f"{score.request_count:,}",
                f"{score.mean_delay:.0f}",
                f"{scores['searchengine'].mean_delay / score.mean_delay:.2f}",
                f"{score.missed_count:,}",
            )
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
