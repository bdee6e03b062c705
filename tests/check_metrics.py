"""check_metrics.py METRICS_JSON CHECK...: exits with 1 if a check fails. See docs/suites.md."""

from nemo_rl.suites.steps import check_metrics, run

if __name__ == "__main__":
    run(check_metrics)
