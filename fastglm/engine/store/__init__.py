"""Rows kept between passes: in memory, on the workers or in the temporary folder."""
