"""`python -m fastglm` is the command line."""

import sys

from fastglm.cli import main

if __name__ == "__main__":
    sys.exit(main())
