#!/bin/bash
# Trains on several nodes, and queues itself again until the run has finished:
#   sbatch examples/slurm.sbatch my.yaml /shared/runs/a [OVERRIDE ...]
#SBATCH --job-name=recipe-run
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Leave time for one step, a validation and a save.
#SBATCH --signal=B:USR1@600

recipe=$1
output_dir=$2  # The same for every attempt, and on a file system that all nodes share.
shift 2

# A file, and not a signal to torchrun, which would give the ranks only 30 seconds.
stop_file="$output_dir.stop.$SLURM_JOB_ID"
rm -f "$stop_file"
trap 'touch "$stop_file"' USR1

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts 2 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):${PORT:-29500}" \
    -m recipe_engine "$recipe" --output_dir "$output_dir" --callbacks.stop_file.path "$(realpath -m "$stop_file")" "$@" &
job=$!

# The signal ends a wait early.
while wait "$job"; status=$?; kill -0 "$job" 2> /dev/null; do :; done

if [[ -e $stop_file ]]; then
    rm "$stop_file"
    grep -q '"status": "finished"' "$output_dir/summary.json" || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
