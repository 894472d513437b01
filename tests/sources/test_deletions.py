import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.sources.deletions import Deletions


@settings(derandomize=True, deadline=None)
@given(st.lists(st.booleans(), max_size=40), *[st.integers(0, 25)] * 3)
def test_any_stretch_of_any_part_has_the_masks_rows(deleted, first, skipped, rows):
    live = [not bit for bit in deleted] + [True] * 75
    part = Deletions.of(np.array(deleted, bool)).within(first, skipped + rows)
    start = first + skipped
    found = part.live(start, rows).tolist() if part else [True] * rows
    assert found == live[start : start + rows]
