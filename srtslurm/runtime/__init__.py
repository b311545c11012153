"""The supervisor: runs a job's steps. Standard library only, Python 3.9, and no engine's name."""
