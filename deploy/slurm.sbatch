#!/bin/bash
# Usage: sbatch deploy/slurm.sbatch --dir DIR [other flags of shoal run] SCRIPT [ARGS]
#SBATCH --job-name=shoal
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Slurm does not requeue a job that meets its time limit, so this script does, two minutes before.
#SBATCH --signal=B:USR1@120

trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# Some versions of srun do not take the CPUs from sbatch. The job goes on without a task that fails.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 shoal run "$@" &

# A shell runs a trap only between commands, and a trap ends the wait.
step=$!
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
exit "$status"
