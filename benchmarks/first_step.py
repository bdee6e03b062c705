"""How long the tiny recipe takes from its command to the end of its first step, on Ray and in one process.

    uv run python benchmarks/first_step.py [REPEATS]

The figures count only if both ways log the same training and validation metrics.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SCRIPT = Path(__file__).parents[1] / "examples" / "run_grpo.py"
RECIPE = ["--config", "grpo-glm5.2-tiny-1n0g-megatron", "grpo.max_num_steps=2"]


def run(in_process: bool) -> tuple[float, list[dict[str, float]]]:
    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, SCRIPT, *RECIPE, f"logger.log_dir={logs}", f"cluster.in_process={in_process}"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            (seconds,) = [time.perf_counter() - start for line in process.stdout if line.startswith("step 1/")]
        assert process.returncode == 0
        rows = map(json.loads, Path(logs, "metrics.jsonl").read_text().splitlines())
        return seconds, [{k: v for k, v in row.items() if k.startswith(("train/", "validation/"))} for row in rows]


if __name__ == "__main__":
    pairs = [(run(in_process=False), run(in_process=True)) for _ in range(int((sys.argv[1:] or [3])[0]))]
    assert all(on_ray[1] == in_process[1] for on_ray, in_process in pairs), "the metrics differ"
    on_ray, in_process = (median(pair[way][0] for pair in pairs) for way in (0, 1))
    print(f"On Ray: {on_ray:.1f} s. In one process: {in_process:.1f} s, which is {in_process / on_ray:.0%} of that.")
