executor: slurm
jobs: 100
# A job that is cancelled or runs out of memory or time is resubmitted with twice as much.
retries: 2
latency-wait: 60
# With sbatch --wrap, a shell would evaluate $ and backticks in the names of files and columns.
slurm-pass-command-as-script: true
# sacct reports "CANCELLED by <uid>", which the plugin takes for a running job. squeue needs no accounting, either.
slurm-status-command: squeue
# The plugin requires Slurm's MinJobAge to be a multiple of this.
slurm-init-seconds-before-status-checks: 10
seconds-between-status-checks: 5
# To name a partition or an account:
# default-resources:
#   slurm_partition: short
#   slurm_account: my-lab
