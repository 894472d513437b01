"""Serial compiled loops over rows. They know nothing of families, files or Dask."""
