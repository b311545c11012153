"""The run directory, which is the database: its paths and its typed records. Standard library only, Python 3.9."""

FORMAT = 2
