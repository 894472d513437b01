"""Tests, intervals, other covariances and marginal effects of a fitted model."""
