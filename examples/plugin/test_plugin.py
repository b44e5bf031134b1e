import torch

import opir


def test_the_provider_and_the_pattern_are_right():
    result = opir.check(provider="example")
    assert result, str(result)


def test_the_pattern_is_found_in_a_model():
    report = opir.explain(lambda gate, up: up * (gate / (1 + (-gate).exp())), torch.ones(2, 8), torch.ones(2, 8))
    assert list(report.selected_impls) == ["silu_and_mul"]
