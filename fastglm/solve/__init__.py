"""Newton's method, penalties and covariances. They see the rows only as sums."""
