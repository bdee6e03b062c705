#!/bin/bash
#SBATCH --nodes=1 --time=30 --exclusive
[[ $0 == */slurm_script ]] && SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) || SCRIPT=$0 # sbatch runs a copy
source "$(dirname "${SCRIPT%" $*"}")/common.env" || exit

MAX_STEPS=30
exit_if_max_steps_reached

cd "$PROJECT_ROOT"
PORT=$(uv run python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
(
    uv run --extra openenv examples/custom/openenv_server.py "$PORT" &
    tail --pid=$$ -f /dev/null # the server ends when this script does
    kill $!
) >"$EXP_DIR/server.log" 2>&1 &
timeout 300 bash -c "until : </dev/tcp/127.0.0.1/$PORT; do sleep 1; done" 2>/dev/null

train "env.agent.options.url=http://127.0.0.1:$PORT" "$@"
check_metrics \
    'max(data["train/token_mult_prob_error"]) < 1.001' \
    'mean(data["train/reward"], -5) > 0.5' \
    'data["validation/reward"]["30"] > 0.5'
