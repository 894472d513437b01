"""Rating tables: a base rate, and look-up tables that multiply it."""
