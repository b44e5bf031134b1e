import re

import pytest

from tests.helpers import ROOT, run_python

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def downloads(page):
    return "from_pretrained(name, " in page.read_text()


def with_marks(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.download] * downloads(page))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(map(with_marks, PAGES)))
def test_the_code_on_each_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    # A real model would take minutes in Triton's interpreter, which a reader does not turn on.
    environment = {"TRITON_INTERPRET": None} if downloads(page) else {}
    assert run_python("\n".join([*blocks, "print('done')"]), **environment).endswith("done\n")
