"""Sums over rows, each as chunk, combine and finalise. They know nothing of solvers."""
