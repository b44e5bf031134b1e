import re

import pytest

from tests.helpers import ROOT, run_python

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def with_marks(page):
    return pytest.param(
        page, id=page.name, marks=[pytest.mark.download] * ("from_pretrained(name, " in page.read_text())
    )


@pytest.mark.parametrize("page", list(map(with_marks, PAGES)))
def test_the_code_on_each_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert run_python("\n".join([*blocks, "print('done')"])).endswith("done\n")
