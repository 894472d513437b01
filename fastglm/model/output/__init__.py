"""Predictions elsewhere: written to Parquet, or computed by a database."""
