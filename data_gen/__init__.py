"""Seeded lakes of any size, drawn from models whose coefficients are known."""

from data_gen.lake import ensure, true_model, write
from data_gen.population import Population
from data_gen.workloads import WORKLOADS, Variables, Workload

__all__ = [
    "WORKLOADS",
    "Population",
    "Variables",
    "Workload",
    "ensure",
    "true_model",
    "write",
]
