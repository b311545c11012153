"""The name under which format 1 noted when a tool's requests ran."""

WINDOW = ".window.json"
