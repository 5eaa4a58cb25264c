"""The syntax of Kafka's client settings: properties files, JAAS logins, and references to secrets."""

import os
import re
from pathlib import Path
from typing import Final

from dedup_transforms.core.errors import brief

_LOGIN_OPTION = re.compile(r"""([\w.]+)\s*=\s*(?:(["'])((?:\\.|(?!\2)[^\\])*)\2|([^\s;"']+))""")
# What Kafka takes for a reference, and those of them that need no plugin.
REFERENCE: Final = re.compile(r"\$\{[^}:]*:[^}]*\}")
_PROVIDED = re.compile(
    r"\$\{(?:env:(?P<variable>[^:]+)|(?P<provider>file|directory):(?P<path>.+?):(?P<key>.+))\}"
)


class NotOnThisMachine(ValueError):
    """A setting names a variable or a file that this process lacks. The workers may have it."""


def read_properties(path: str | Path) -> dict[str, str]:
    """Reads a Java properties file, such as Kafka's own tools take."""
    import javaproperties  # slow to import

    lines = javaproperties.parse(Path(path).read_text(encoding="utf-8-sig"))
    settings = [line for line in lines if isinstance(line, javaproperties.KeyValue)]
    for number, setting in enumerate(settings, 1):
        if setting.source.strip() == setting.key:  # It may be a password, which a later refusal would show.
            raise ValueError(f"setting {number} in {path} is not of the form name=value")
    return {setting.key: setting.value for setting in settings}


def read_login(jaas: str) -> dict[str, str]:
    """The options of a `sasl.jaas.config`, such as `username`."""
    import javaproperties

    options = _LOGIN_OPTION.findall(jaas)
    return {name: bare or javaproperties.unescape(quoted) for name, _, quoted, bare in options}


def check_references(setting: str, text: str) -> None:
    if not all(map(_PROVIDED.fullmatch, REFERENCE.findall(text))):
        raise ValueError(
            f"the Kafka setting {brief(setting)} may refer only to ${{env:NAME}}, ${{file:PATH:KEY}}"
            " or ${directory:PATH:FILE}"
        )


def resolve(setting: str, text: str) -> str:
    """Puts each secret in the place of its reference. `setting` is for the error."""

    def secret(reference: re.Match[str]) -> str:
        parts = _PROVIDED.fullmatch(reference[0])
        assert parts, "check_references comes first"
        variable, provider, path, key = parts.groups()
        try:
            if variable:
                source = f"the environment variable {brief(variable)}"
                return os.environ[variable]
            if provider == "file":
                source = f"{brief(key)} in the properties file {brief(path)}"
                return read_properties(path)[key]
            source = f"the file {brief(key)} in {brief(path)}"
            return Path(path, key).read_text(encoding="utf-8").rstrip("\n")
        except (KeyError, OSError, ValueError):  # A decoding error would show a part of the secret.
            raise NotOnThisMachine(
                f"the Kafka setting {brief(setting)} needs {source}, which can't be read here"
            ) from None

    return REFERENCE.sub(secret, text)
