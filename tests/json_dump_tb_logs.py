"""json_dump_tb_logs.py LOG_DIR --output_path METRICS_JSON: writes what check_metrics.py reads."""

from nemo_rl.suites.steps import dump_metrics, run

if __name__ == "__main__":
    run(dump_metrics)
