"""Where a run is submitted from: the cluster file, the hardware table and what this machine has."""
