"""The alert rules, evaluated by Prometheus's own tool."""

import subprocess
from pathlib import Path

from tests.support.programs import require_program

CASES = Path(__file__).with_name("alert_cases.yaml")


def test_the_rules_fire_and_clear_as_the_cases_say():
    promtool = require_program("promtool", "install Prometheus (apt-get install prometheus)")
    rules = CASES.parents[2] / "deploy/monitoring/alerts.yaml"
    for arguments in (["check", "rules", rules], ["test", "rules", CASES]):
        result = subprocess.run([promtool, *arguments], capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stdout + result.stderr
