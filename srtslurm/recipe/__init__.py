"""Frozen, validated models of a recipe and of the cluster file."""
