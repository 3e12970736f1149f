"""The settings that are not plain native switches."""

import pytest

import flashloss
from flashloss import _settings


def test_max_saved_bytes_is_none_until_set_and_again_after_a_block():
    assert flashloss.settings()["max_saved_bytes"] is None
    with flashloss.configure(max_saved_bytes=5 << 30):
        with flashloss.configure(max_saved_bytes=0):
            assert flashloss.settings()["max_saved_bytes"] == 0
        assert flashloss.settings()["max_saved_bytes"] == 5 << 30
    assert flashloss.settings()["max_saved_bytes"] is None


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (2**63, ValueError), (1e9, TypeError), (True, TypeError)]
)
def test_bad_max_saved_bytes_changes_nothing(value, error):
    before = flashloss.settings()
    with pytest.raises(error, match="max_saved_bytes"):
        flashloss.configure(compiled_code=False, max_saved_bytes=value)
    assert flashloss.settings() == before


def test_environment_variables(monkeypatch):
    monkeypatch.setenv("FLASHLOSS_COMPILED_CODE", "0")
    monkeypatch.setenv("FLASHLOSS_MAX_SAVED_BYTES", "4096")
    names = ("compiled_code", "max_saved_bytes")
    with flashloss.configure(**{name: _settings._from_environment(name) for name in names}):
        assert [flashloss.settings()[name] for name in names] == [False, 4096]
    monkeypatch.setenv("FLASHLOSS_MAX_SAVED_BYTES", "4GB")
    with pytest.raises(ValueError, match="FLASHLOSS_MAX_SAVED_BYTES is '4GB'"):
        _settings._from_environment("max_saved_bytes")
