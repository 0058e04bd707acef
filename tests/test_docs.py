"""The `python` blocks of each page run in order, in one namespace. A `py` block is only shown."""

import re
import sys
import types
from pathlib import Path

import pytest

import tn_lightning as tnl

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.filterwarnings("ignore:The dirpath has changed")  # Lightning's default logger, on a resume.
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, monkeypatch):
    text, module = page.read_text("utf-8"), types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for plugin in re.findall(r"^(?:import|from) (tnl_\w+)", text, re.MULTILINE):
        pytest.importorskip(plugin)
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), vars(module))


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert set(tnl.__all__) - {"data", "meters"} <= set(
        re.findall(r"^::: .*\.(\w+)$", reference, re.MULTILINE)
    )
