"""Frames as tables for a terminal, Markdown for a pull request, and a page for a review."""
