"""A progress bar for each pass, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Passes shorter than this many seconds show nothing.
DELAY = 0.3


def interactive() -> bool:
    """Whether a person is watching: in a terminal or a notebook."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def bar(label: str, rows: list[int | None]) -> Iterator[Callable[[list[int]], object]]:
    """Yield a function to call with the indices of inputs that are done."""
    from tqdm.auto import tqdm

    known = None not in rows
    sizes = [size if known and size else 1 for size in rows]
    unit = " rows" if known else " parts"
    with tqdm(
        desc=label,
        total=sum(sizes),
        unit=unit,
        unit_scale=known,
        leave=False,
        delay=DELAY,
    ) as shown:
        yield lambda indices: shown.update(sum(sizes[at] for at in indices))
