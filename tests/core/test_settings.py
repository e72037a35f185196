import pytest

from braidflow.core import settings
from tests.support import run_program


@pytest.mark.parametrize(
    ("setting", "text", "value"),
    [
        (settings.MEMORY_LIMIT, "1000", 1000),
        (settings.MEMORY_LIMIT, "512MB", 512 * 10**6),
        (settings.MEMORY_LIMIT, " 1.5 GiB ", 3 * 2**29),
        (settings.MEMORY_LIMIT, "99999999999tb", 2**62),
        (settings.MEMORY_LIMIT, "", None),
        (settings.NUM_THREADS, "3", 3),
        (settings.CPU_TARGET, "AVX2", "avx2"),
    ],
)
def test_values(monkeypatch, setting, text, value):
    monkeypatch.setenv(setting.name, text)
    assert setting.get() == value


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        *((settings.MEMORY_LIMIT, text) for text in ("lots", "-1", "2 parsecs")),
        *((settings.NUM_THREADS, text) for text in ("0", "1.5")),
        (settings.CPU_TARGET, "sse"),
    ],
)
def test_a_bad_value_names_the_variable_and_what_it_accepts(monkeypatch, setting, text):
    monkeypatch.setenv(setting.name, text)
    with pytest.raises(ValueError, match=f"{setting.name}='{text}'.*{setting.accepted}"):
        setting.get()


def test_a_bad_value_stops_the_import():
    result = run_program("", BRAIDFLOW_NUM_THREADS="many")
    assert result.returncode == 1
    assert "BRAIDFLOW_NUM_THREADS='many' is not valid" in result.stderr
