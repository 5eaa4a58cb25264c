"""The `dedup-transforms` program. A command is a module with `add_arguments` and `run`."""

import argparse
import difflib
import importlib
import re
import sys
from collections.abc import Sequence
from typing import Any, Final, NoReturn

from dedup_transforms.cli.config import with_config
from dedup_transforms.cli.errors import Failure, UsageError, quiet_libraries, say, silence

_PROGRAM: Final = "dedup-transforms"
_COMMANDS: Final = {
    "files": "deduplicate files, or standard input",
    "kafka": "deduplicate Kafka topics, on Flink or in this process",
    "audit": "check that the Kafka job lost and doubled nothing, or trace a key",
    "recover": "deliver the Kafka job's late records whose keys never came out",
    "state": "look into a --state file, or let a key through again",
}
_EXAMPLES: Final = f"""examples:
  {_PROGRAM} files payments.jsonl --key id --time created_at --allowed-lateness 1m --output out
  tail -f app.log | {_PROGRAM} files - --content --lifetime 1m

Each command has its own --help."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise UsageError(re.sub(r"://\S*@", "://...@", message))  # it may quote a URL with a password


class _StoreOnce(argparse._StoreAction):
    """By argparse's own rule the last value wins, and the others are dropped in silence."""

    is_given = False

    def __call__(self, parser: Any, args: Any, values: Any, flag: str | None = None) -> None:
        if flag and self.is_given:
            parser.error(f"{flag} takes one value, and is given twice: give it once")
        self.is_given = True
        super().__call__(parser, args, values, flag)


class _PassToBeam(argparse.Action):
    def __call__(self, parser: Any, args: Any, values: Any, flag: str | None = None) -> None:
        if isinstance(values, str):
            args.beam_args.append(f"{flag}={values}")
        else:
            args.beam_args.extend([flag, *(values or ())])


class _ShowVersion(argparse.Action):
    def __call__(self, parser: Any, args: Any, values: Any, flag: str | None = None) -> None:
        from importlib.metadata import version  # slow to import

        print(_PROGRAM, version(_PROGRAM))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        name = _top_parser().parse_args(words[:1]).command
        command = importlib.import_module(f"{__package__}.{name}")
        parser = _Parser(prog=f"{_PROGRAM} {name}", description=_COMMANDS[name])
        command.add_arguments(parser)
        args = _parse(parser, with_config(parser, words[1:], lambda: _beam_parser()._option_string_actions))
        status: int = command.run(args, args.beam_args)
        return status
    except UsageError as error:
        say(f"{_PROGRAM}: {error}")
        return error.status
    except MemoryError:
        advice = (
            "give it more, or hold fewer keys with --time and a shorter --allowed-lateness, or --max-keys"
        )
        say(f"{_PROGRAM}: out of memory: {advice}")
        return Failure.status if words[0] == "kafka" else UsageError.status
    except BrokenPipeError:
        silence(sys.stdout)
        return 0
    except KeyboardInterrupt:
        return 130


def _top_parser() -> _Parser:
    parser = _Parser(
        prog=_PROGRAM, description="Makes an at-least-once stream effectively once.", epilog=_EXAMPLES
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{" + ",".join(_COMMANDS) + "}")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _parse(parser: _Parser, words: list[str]) -> argparse.Namespace:
    """Sets Beam's own options aside in `beam_args`. Any other unknown flag is an error."""
    own = list(parser._option_string_actions)
    options = words[: words.index("--")] if "--" in words else words
    unknown = [flag for word in options if word[:2] == "--" and (flag := word.split("=")[0]) not in own]
    beam = _beam_parser() if unknown else None
    for flag in dict.fromkeys(unknown):
        if beam is None or flag not in beam._option_string_actions:
            near = difflib.get_close_matches(flag, own, 1)
            raise UsageError(f"unknown option {flag}" + (f": did you mean {near[0]}?" if near else ""))
        nargs = beam._option_string_actions[flag].nargs
        parser.add_argument(flag, nargs=nargs, action=_PassToBeam, dest="beam_args", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args(words, argparse.Namespace(beam_args=[]))
    if beam is not None:
        beam.parse_args(args.beam_args)
    _refuse_an_input_after_seen(options)
    return args


def _refuse_an_input_after_seen(words: list[str]) -> None:
    """An unquoted glob would make inputs of all its files but the first, and so emit them again."""
    for flag, after in zip(words, words[2:], strict=False):
        if flag == "--seen" and not after.startswith("-"):
            raise UsageError(
                f"{after!r} could be an input or another --seen: quote a glob, repeat --seen for each name,"
                " and put the inputs first"
            )


def _beam_parser() -> argparse.ArgumentParser:
    with quiet_libraries():
        from apache_beam.options import pipeline_options

    class BeamParser(_Parser, pipeline_options._BeamArgumentParser):  # type: ignore[misc]
        pass

    parser = BeamParser(add_help=False, conflict_handler="resolve")
    for group in pipeline_options.PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)
    return parser
