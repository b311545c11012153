"""Stands in for `python3 -m sglang.launch_server`."""

from serve import main

main()
