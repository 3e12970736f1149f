"""The settings that are not plain native switches, and the environment variables."""

import pytest

import _flashloss_autoload
import flashloss
from flashloss._runtime import settings as _settings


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


ON = ["1", "true", "True", "YES", "on", " 1 ", '"1"', "'true'", "1\r"]
OFF = ["0", "false", "FALSE", "No", "off", " 0", '"0"']
UNSET = ["", " ", '""', "None"]


@pytest.mark.parametrize("name", _settings._SWITCHES)
def test_a_switch_as_people_type_it(name, monkeypatch):
    variable = f"FLASHLOSS_{name.upper()}"
    for texts, expected in [(ON, True), (OFF, False), (UNSET, None)]:
        for text in texts:
            monkeypatch.setenv(variable, text)
            assert _settings._from_environment(name) is expected
    for text in ("2", "1,0", "enabled?"):
        monkeypatch.setenv(variable, text)
        with pytest.raises(ValueError, match=f"{variable} is .*, but must be 0 or 1"):
            _settings._from_environment(name)


def test_a_byte_count_as_people_type_it(monkeypatch):
    for text in (" 4096 ", '"4096"', "4_096"):
        monkeypatch.setenv("FLASHLOSS_MAX_SAVED_BYTES", text)
        assert _settings._from_environment("max_saved_bytes") == 4096
    for text in ("-1", "4,096", "4.096", "true", str(2**63)):
        monkeypatch.setenv("FLASHLOSS_MAX_SAVED_BYTES", text)
        with pytest.raises(ValueError, match="FLASHLOSS_MAX_SAVED_BYTES is .* number of bytes"):
            _settings._from_environment("max_saved_bytes")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([*ON, "CUDA"], {"cuda"}),
        ([*OFF, *UNSET], set()),
        (["ALL", "'All'"], {"cuda", "transformers", "trl"}),
        (["CPU, TRL", "cpu trl", "cpu;trl", "cpu,trl,", "['cpu', 'trl']"], {"cpu", "trl"}),
    ],
)
def test_enable_as_people_type_it(texts, expected, monkeypatch):
    enabled = set()
    monkeypatch.delenv("FLASHLOSS_REPORT", raising=False)
    monkeypatch.setattr(flashloss, "enable", enabled.add)
    for name in ("transformers", "trl"):
        library = getattr(flashloss.integrations, name)
        monkeypatch.setattr(library, "enable", lambda name=name: enabled.add(name))
    for text in texts:
        enabled.clear()
        monkeypatch.setenv("FLASHLOSS_ENABLE", text)
        _flashloss_autoload.enable_from_environment()
        assert enabled == expected


def test_report_as_people_type_it(monkeypatch):
    at_exit = []
    monkeypatch.delenv("FLASHLOSS_ENABLE", raising=False)
    monkeypatch.setenv(_flashloss_autoload._REPORTER, "0")
    monkeypatch.setattr("atexit.register", at_exit.append)
    for text in (*ON, *OFF, *UNSET):
        at_exit.clear()
        monkeypatch.setenv("FLASHLOSS_REPORT", text)
        _flashloss_autoload.enable_from_environment()
        assert len(at_exit) == (text in ON)
