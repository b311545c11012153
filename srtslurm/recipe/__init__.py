"""Frozen, validated models of a recipe and of the cluster file."""

from srtslurm.recipe.site import load_cluster

__all__ = ["load_cluster"]
