"""Evaluation clients that run inside a job, often in the engine's image: standard library only, from Python 3.9."""
