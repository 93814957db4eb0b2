"""Every Python example in the docs runs. The blocks of one page share their variables. `make docs` checks the links."""

import re

import fused_ops_autotune
import pytest
from support import ROOT

import fused_ops

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(compile(block, page.name, "exec"), variables)


@pytest.mark.parametrize("package", [fused_ops, fused_ops.optim, fused_ops.nn, fused_ops.aclnn, fused_ops_autotune])
def test_every_public_name_has_a_docstring(package):
    assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []
