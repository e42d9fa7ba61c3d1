"""The Grafana panels that total a range, for series that begin in it, restart or have gaps."""

import json
import re
import subprocess

from tests.telemetry.test_prometheus import DASHBOARD, program

TOTALS = [
    target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
    if re.search(r"capneg_(outcomes|guard_denials)_total.*\$__range", target["expr"])
]
LABELS = '{job="capneg-workers", outcome="rejected", reason="any"}'
HISTORIES = {
    "new, then restarted": ("_x70 1 500 1000 1000 1000 1x5", 1001),
    "new, and scraped once": ("_x80 7", 7),
    "new, and flat": ("_x50 7x30", 7),
    "older than the range": ("900x50 910x29", 10),
    "older, and restarted": ("900x40 910x9 5x29", 15),
    "older, and not scraped as the range begins": ("900x18 stale _ 900x29 910x29", 10),
}
"""A sample a minute, and the events from minute 20 to minute 80."""


def test_a_total_counts_each_event_in_the_range_once(tmp_path):
    assert len(TOTALS) >= 4
    cases = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [
                {"series": f"capneg_{metric}_total{LABELS}", "values": values}
                for metric in ("outcomes", "guard_denials")
            ],
            "promql_expr_test": [
                {
                    # To within what `increase` extrapolates.
                    "expr": f"round(sum({query.replace('$__range', '1h')}) / {events}, 0.05)",
                    "eval_time": "80m",
                    "exp_samples": [{"labels": "{}", "value": 1}],
                }
                for query in TOTALS
            ],
        }
        for name, (values, events) in HISTORIES.items()
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"tests": cases}))
    command = [program("promtool"), "test", "rules", tmp_path / "tests.yml"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
