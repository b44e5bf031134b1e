import opir


def test_the_provider_is_right():
    result = opir.check(provider="example")
    assert result, str(result)
