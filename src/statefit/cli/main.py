"""The `statefit` command: parse, call, print."""

import atexit
import contextlib
import gc
import os
import pkgutil
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence

from statefit.cli.destinations import check_destinations
from statefit.cli.output import Output, Status
from statefit.cli.parser import UsageError, parse
from statefit.cli.terminal import as_json, say, with_flags
from statefit.errors import StatefitError, StatefitWarning


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        return _run(list(sys.argv[1:] if argv is None else argv), own_process=argv is None)
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.PIPE_CLOSED
    except OSError as error:
        say(f"statefit: error: {error}", error=True)
        return Status.FAILED


def _run(words: list[str], own_process: bool) -> int:
    output, problem, args = Output(), None, Namespace(json="--json" in words)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", StatefitWarning)
        try:
            args = parse(words)
            check_destinations(args)
            with _lasting() if own_process else contextlib.nullcontext():
                command = pkgutil.resolve_name(f"statefit.cli.{args.action}")
            # Whatever a user's model prints must stay out of the JSON.
            with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
                command(args, output)
        except UsageError as error:
            problem, output.status = str(error), Status.USAGE
        except StatefitError as error:
            problem, output.status = str(error), Status.FAILED
        except MemoryError as error:
            problem, output.status = f"memory ran out. {error}".strip(), Status.FAILED
        except KeyboardInterrupt:
            problem, output.status = "interrupted", Status.INTERRUPTED
    _print(output, problem, [str(warning.message) for warning in caught], args)
    return int(output.status)


@contextlib.contextmanager
def _lasting() -> Iterator[None]:
    """Keep the garbage collector off what lives to the end. That is a fifth of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


def _print(output: Output, problem: str | None, messages: list[str], args: Namespace) -> None:
    options = vars(args)
    problem = problem and with_flags(problem, options)
    messages = [with_flags(text, options) for text in dict.fromkeys(messages)]
    told = output.facts.get("warnings", [])
    messages = [text for text in messages if text not in told]
    if args.json:
        say(as_json(output.facts | {"warnings": [*told, *messages], "error": problem}))
    elif output.paragraphs:
        say("\n\n".join(output.paragraphs))
    for text in messages:
        say(f"statefit: warning: {text}", error=True)
    if problem:
        say(f"statefit: error: {problem}", error=True)
