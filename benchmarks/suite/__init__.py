"""The asv suite, which follows fastglm's side of the race from commit to commit."""

import sys
from pathlib import Path

# For `benchmarks` and `data_gen`. Last, so that the fastglm which asv installed wins.
sys.path.append(str(Path(__file__).parents[2]))
