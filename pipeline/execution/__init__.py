"""Runs a plan, on threads or a cluster, and sums up what happened."""
