"""Seeded lakes of any size, drawn from models whose coefficients are known."""

from data_gen.lake import ensure, write
from data_gen.population import Population
from data_gen.workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Population", "Workload", "ensure", "write"]
