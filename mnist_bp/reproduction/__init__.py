"""Rerunning the published experiments, and reporting on them."""
