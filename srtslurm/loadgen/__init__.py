"""The load generator: a job's `sa-bench` step, and `srtslurm bench`."""
