import pickle
from urllib.error import URLError

import pytest

from dedup_transforms.cli.errors import UsageError
from dedup_transforms.cli.options import naming_flags
from dedup_transforms.core import errors
from dedup_transforms.core.records.parsed import Values
from dedup_transforms.core.records.reading import KeyReader
from dedup_transforms.core.rules.rules import Rules
from tests.core.records.helpers import read_values, reasons


def test_a_refusal_names_its_settings_in_the_library_and_its_flags_in_the_command():
    with pytest.raises(UsageError) as caught, naming_flags():
        Rules.from_settings(expiry="sliding")
    assert str(caught.value) == "--expiry sliding renews a lifetime: give a --lifetime too"
    refusal = caught.value.__cause__
    assert refusal.args == ('expiry="sliding" renews a lifetime: give a lifetime too',)
    assert refusal.settings == ("expiry", "lifetime")


def test_a_users_value_stays_as_it_was_given():
    with pytest.raises(UsageError) as caught, naming_flags():
        Rules.from_settings(lifetime="$max_keys timezone")
    assert str(caught.value).startswith("--lifetime must be a duration such as")
    refusal = caught.value.__cause__
    assert refusal.settings == ("lifetime",)
    for error in (caught.value, refusal, pickle.loads(pickle.dumps(refusal))):
        assert str(error).endswith("not '$max_keys timezone'")


def test_a_refusal_is_a_value_error_or_a_type_error_and_never_both():
    with pytest.raises(TypeError) as wrong_type:
        KeyReader(1.5)
    with pytest.raises(ValueError, match="ignore") as wrong_value:
        KeyReader("id", ignore="at")
    assert not isinstance(wrong_type.value, ValueError)
    assert not isinstance(wrong_value.value, TypeError)


def failing(error, times):
    failures = [error] * times

    def function(record):
        if failures:
            raise failures.pop()
        return 1

    return function


@pytest.mark.parametrize("error", [ConnectionResetError(), TimeoutError(), URLError(TimeoutError())])
@pytest.mark.parametrize("setting", ["key", "event_time", "compare", "order_by", "parse"])
def test_a_connections_error_is_tried_again_and_never_blamed_on_the_record(setting, error, monkeypatch):
    monkeypatch.setattr(errors, "_PAUSES", (0, 0))

    def problems(function):
        if setting == "parse":
            return [value for value in Values.of([0], function).values if value != 1]
        return reasons(
            read_values([{"id": 1}], **{"key": "id", setting: function}, keeps_latest=setting == "order_by")
        )

    assert not problems(failing(error, 2))
    assert problems(failing(KeyError(), 1))
    with pytest.raises(type(error)):
        problems(failing(error, 3))
