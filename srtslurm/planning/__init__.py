"""Recipe to steps. Pure: no clock, disk, network or environment."""
