"""An hour of logs and metrics. At 14:20 a deploy shrinks the connection pool of `payments`."""

import csv
from pathlib import Path
from random import Random

SERVICES = ("checkout", "payments", "search")
_DEPLOY_MINUTE = 20


def generate(directory: Path) -> None:
    random = Random(7)
    (directory / "deploys.log").write_text(
        "14:05:00 search v112: reword the empty results page\n"
        f"14:{_DEPLOY_MINUTE}:00 payments v58: db_pool_size 50 -> 5\n"
    )
    for service in SERVICES:
        lines, rows = [], []
        for minute in range(60):
            is_broken = service != "search" and minute > _DEPLOY_MINUTE
            errors = 0
            for second in range(0, 60, 3):
                if random.random() < (0.4 if is_broken else 0.01):
                    errors += 1
                    entry = f"ERROR {_cause(service) if is_broken else 'client went away'}"
                else:
                    entry = f"INFO served in {random.randint(20, 90)} ms"
                lines.append(f"14:{minute:02}:{second:02} {entry}\n")
            latency = random.randint(2400, 3000) if is_broken else random.randint(70, 110)
            rows.append((f"14:{minute:02}", latency, errors))
        (directory / f"{service}.log").write_text("".join(lines))
        with (directory / f"{service}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("time", "p99_ms", "errors"), *rows])


def _cause(service: str) -> str:
    return "db pool exhausted" if service == "payments" else "timeout calling payments"
