"""Running checks on workers, judging their answers, and quarantine."""
