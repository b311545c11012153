"""From planned points to running supervisors: freeze a run, submit it, follow it, resume it."""
