import pytest

from mlcompopt.toolchains.symbols import short_name


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("main", "main"),
        ("_ZN3dsp3firEPfi", "dsp::fir"),
        ("_ZN3dsp12_GLOBAL__N_13firEi", "dsp::fir"),
    ],
)
def test_a_short_name_is_as_the_source_writes_it(symbol, name):
    assert short_name(symbol) == name
