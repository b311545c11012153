"""Turns other projects' files into recipes."""
