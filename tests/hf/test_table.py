"""The table in docs/models.md is true. Where it is not, `python -m tests.hf.table` rewrites it."""

import pytest

from tests.hf import families, table

RELEASE, ROWS = table.documented()


def test_the_table_lists_every_architecture():
    assert tuple(ROWS) == families.NAMES


@pytest.mark.parametrize("name", ["granite_hybrid", "t5"])
def test_a_few_rows_are_true(name):
    row = table.measured(name)
    assert row.fast_loop == ROWS[name].fast_loop
    # Another release may write its models in other words.
    if table.release() == RELEASE:
        assert row == ROWS[name]


@pytest.mark.slow
@pytest.mark.skipif(table.release() != RELEASE, reason=f"the table is for transformers {RELEASE}")
@pytest.mark.parametrize("name", families.NAMES)
def test_every_row_is_true(name):
    assert table.measured(name) == ROWS[name]
