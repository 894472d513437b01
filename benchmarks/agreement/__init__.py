"""Scripts that compare many seeded fits with those of an R package. Only they need R."""
