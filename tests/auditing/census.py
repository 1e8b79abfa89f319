"""Hold the linter to the audit on many graphs: python -m tests.auditing.census --graphs 2000"""

import argparse
import warnings
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings
from tqdm import tqdm

from tests.auditing.graphs import cases, disagreement


def distinct_cases(count, random_seed):
    found = {}

    @seed(random_seed)
    @settings(
        max_examples=2 * count + 100,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases())
    def collect(case):
        found[case] = None

    collect()
    return list(found)[-count:]  # Hypothesis begins with its simplest ones.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    verdicts, contradicted = Counter(), Counter()
    for case in tqdm(distinct_cases(arguments.graphs, arguments.seed), unit=" graphs"):
        verdict, reports = disagreement(case)
        verdicts[verdict] += 1
        if reports:
            contradicted[verdict] += 1
            print(f"{verdict}, but the audit disagrees: {reports}\n", flush=True)
    print(f"{verdicts.total()} graphs: {dict(verdicts)}; disagreements: {dict(contradicted)}")
    return int(bool(contradicted))


if __name__ == "__main__":
    raise SystemExit(main())
