"""The manual's examples run as they are printed."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(
    r"^(?P<skip> *<!-- not run -->\s*\n)?(?P<indent> *)```(?P<language>\w*).*\n"
    r"(?P<code>(?:.*\n)*?)(?P=indent)```$",
    re.MULTILINE,
)

# What a page's commands take for granted that the reader has.
SETUP = {
    "command-line.md": """
from pathlib import Path
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
rows = pd.DataFrame({
    "quote_id": range(600),
    "year": rng.integers(2022, 2025, 600),
    "age": rng.uniform(18, 80, 600),
    "region": rng.choice(["east", "west"], 600),
    "exposure": rng.uniform(0.5, 1, 600),
    "claims": rng.poisson(1, 600),
})
Path("lake").mkdir()
rows.to_parquet("lake/policies", partition_cols=["year"])
rows.drop(columns="claims").to_parquet("lake/quotes", partition_cols=["year"])
""",
    "nightly-jobs.md": """
from pathlib import Path
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
rows = pd.DataFrame({
    "id": range(2000),
    "region": rng.choice(["east", "west"], 2000),
    "age": rng.integers(18, 80, 2000),
    "fuel": rng.choice(["diesel", "petrol"], 2000),
    "years": rng.uniform(0.5, 1, 2000),
})
rows["claims"] = rng.poisson(rows.years * 20 / rows.age)
Path("lake").mkdir()
rows.to_parquet("lake/policies", partition_cols=["region"])
rows.drop(columns="claims").to_parquet("lake/quotes", partition_cols=["region"])
""",
}


class Example(NamedTuple):
    line: int
    shell: bool
    code: str


def examples(text):
    """Each Python block, and each `fastglm` command up to any pipe, in order."""
    for block in FENCE.finditer(text):
        if block["skip"]:
            continue
        line = text.count("\n", 0, block.start("code"))
        code = re.sub(f"(?m)^{block['indent']}", "", block["code"])
        if block["language"] == "python":
            yield Example(line, False, code)
        elif block["language"] in ("sh", "bash", "shell"):
            for command in re.findall(r"(?m)^fastglm .*", code.replace("\\\n", "")):
                yield Example(line, True, command.partition(" | jq ")[0])


def run_command(command):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    done = subprocess.run(
        command,
        shell=True,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, f"{command}\n{done.stderr}"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(examples(page.read_text("utf-8")))],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_in_order_in_an_empty_folder(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(SETUP.get(page.name, ""), {})
    names = {"__name__": "__main__"}
    for line, shell, code in examples(page.read_text("utf-8")):
        if shell:
            run_command(code)
        else:  # padded, so that a traceback gives the page's own line
            exec(compile("\n" * line + code, str(page), "exec"), names)


def test_examples_are_found_unless_they_are_marked():
    text = (
        "```python\na = 1\n```\n"
        "<!-- not run -->\n```python\nb = 2\n```\n"
        "```\nfastglm output\n```\n"
        "- item\n\n  ```python\n  c = 3\n  ```\n"
        "```sh\nmake demo\nfastglm fit d \\\n'y ~ x | g' --json | jq .\n```\n"
    )
    assert list(examples(text)) == [
        (1, False, "a = 1\n"),
        (13, False, "c = 3\n"),
        (16, True, "fastglm fit d 'y ~ x | g' --json"),
    ]


def test_the_readme_lists_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text("utf-8"))
    assert set(linked) == {page.name for page in PAGES[1:]}
