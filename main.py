"""The command line: it parses flags, and owns the terminal, the signals and the exit status."""

import _thread
import argparse
import contextlib
import gc
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from a3c_trader import __version__
from a3c_trader.migrations import validate_not_retired
from a3c_trader.processes import StopEvent, get_stop_signals, ignore_broken_pipe
from a3c_trader.settings import GROUP_BY_OPTION, GROUPS, OPTIONS, Settings
from a3c_trader.settings.options import MutableSettingValues
from a3c_trader.settings.resolve import ALIASES, get_value_types, resolve_flags
from a3c_trader.startup import speed_up_imports
from a3c_trader.utils import RunError, UserError, decode_surrogates, format_suggestion, import_extra

DESCRIPTION = "Train reinforcement-learning agents to trade, and test them honestly."
EXAMPLE = "Try: %(prog)s --code NASDAQ    (an offline sample; about 15 seconds)"
METAVARS: dict[object, str] = {int: "N", float: "X", "load": "NAME", "runs": "NAME", "home": "DIR"}
METAVARS |= {"data": "FILE", "funding": "FILE", "cluster": "ADDRESS", "split": "DATE:RATIO"}
METAVARS |= {"features": "COLUMN"} | dict.fromkeys(("members", "instruments", "holdings"), "FILE")
DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
SIGNAL_DEBOUNCE_SECONDS = 0.5  # `timeout` and other wrappers deliver one signal twice


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


def parse_integer(text: str) -> int:
    """Parse `text` as an integer, also in forms such as 2e6 and 1,000."""
    if not (value := parse_number(text)).is_integer():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(value)


def parse_number(text: str) -> float:
    first, *groups = text.partition(".")[0].split(",")
    is_grouped = all(len(group) == 3 for group in groups) and first.strip("-+0")
    try:
        return float(text.replace(",", "") if is_grouped else text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text or repr(text)} is not a number like 0.001 or 1e8"
        ) from None


def build_parser(lists_all: bool = False) -> Parser:
    parser = Parser(
        usage="%(prog)s [--mode MODE] [--code CODE ...] [options]",
        description=DESCRIPTION,
        epilog=EXAMPLE,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=26, width=100),
    )
    parser.add_argument("--help_all", action="store_true", help="show every setting")
    parser.add_argument("--config", metavar="FILE", help="TOML file of settings; flags override it")
    parser.add_argument("--version", action="version", version=f"a3c-trader {__version__}")
    groups = {group: parser.add_argument_group(group.title) for group in GROUPS.values()}
    for name, option in OPTIONS.items():
        (value_type, *other_types), is_list = get_value_types(name)
        if value_type is Mapping:
            continue
        keywords: MutableSettingValues = {"dest": name, "help": argparse.SUPPRESS}
        if lists_all or option.is_common:
            keywords["help"] = format_help(name).replace("%", "%%")
        add_argument = groups[GROUP_BY_OPTION[name]].add_argument
        if value_type is bool:
            add_argument(f"--{name}", action="store_true", **keywords)
            is_listed = (lists_all or option.is_common) and getattr(GROUP_BY_OPTION[name], name)
            keywords["help"] = f"the opposite of --{name}" if is_listed else argparse.SUPPRESS
            add_argument(f"--no_{name}", action="store_false", **keywords)
            continue
        keywords["metavar"] = METAVARS.get(
            name, METAVARS.get(value_type, name.upper().split("_")[-1])
        )
        if not other_types:
            keywords["type"] = {int: parse_integer, float: parse_number}.get(value_type, str)
        if is_list:
            keywords |= {"nargs": "+", "action": "extend"}
        add_argument(f"--{name}", **keywords)
        keywords["help"] = f"the same as --{name}" if lists_all else argparse.SUPPRESS
        for alias in (alias for alias, meaning in ALIASES.items() if meaning == name):
            add_argument(f"--{alias}", **keywords)
    return parser


def format_help(name: str) -> str:
    option = OPTIONS[name]
    default = getattr(GROUP_BY_OPTION[name], name, None)
    choices = f": {' '.join(option.choices)}" if option.choices else ""
    default_text = f"{default:.10g}" if isinstance(default, float) else default
    has_default = default is not None and default != () and default is not False
    return option.help + choices + (f" (default {default_text})" if has_default else "")


def parse_settings(arguments: Sequence[str]) -> tuple[Settings, set[str]]:
    """Return the settings in `arguments`, and the names that flags or a config set explicitly."""
    parsed, unknown = build_parser().parse_known_args(arguments)
    if unknown:
        validate_not_retired(unknown[0].partition("=")[0].lstrip("-"))
        hint = format_suggestion(unknown[0].partition("=")[0], (f"--{name}" for name in OPTIONS))
        raise UserError(f"There is no option {unknown[0]}.{hint or ' See --help.'}")
    flags: MutableSettingValues = {
        k: tuple(v) if isinstance(v, list) else v for k, v in vars(parsed).items()
    }
    if flags.pop("help_all", False):
        build_parser(lists_all=True).print_help()
        raise SystemExit(0)
    settings = Settings.from_values(resolve_flags(flags))
    defaults = Settings.from_values(
        {k: v for k, v in settings.get_explicit_values().items() if k in ("model", "env")}
    )
    changed = {
        name
        for name, value in settings.get_explicit_values().items()
        if value != defaults.get_values()[name]
    }
    return settings, changed | flags.keys()


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[StopEvent]:
    """Yield an event that the first stop signal sets, so a run can save. A second one aborts."""
    stop = StopEvent()
    first_signal_time = math.inf

    def handle_signal(number: int, _: object) -> None:
        nonlocal first_signal_time
        if first_signal_time == math.inf:
            first_signal_time = time.monotonic()
            stop.set()
            if not stop.is_graceful_stop_enabled:
                raise KeyboardInterrupt
        elif (
            time.monotonic() > first_signal_time + SIGNAL_DEBOUNCE_SECONDS
            and signal.Signals(number).name != "SIGHUP"
        ):
            raise KeyboardInterrupt

    previous_handlers = {
        number: signal.signal(number, handle_signal) for number in get_stop_signals()
    }
    try:
        yield stop
    finally:
        stop.set()  # which ends the watch for a stop file
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def watch_stop_file(path: Path, stop: StopEvent) -> None:
    """Interrupt the main thread once `path` exists. Windows has no SIGTERM to catch."""

    def poll_file() -> None:
        while not stop.is_set():
            with contextlib.suppress(OSError):
                if path.exists():
                    return _thread.interrupt_main()
            time.sleep(0.1)

    threading.Thread(target=poll_file, daemon=True).start()


def open_gui(settings: Settings) -> int:
    import_extra("PySide6", "gui")
    # Qt would abort the whole process.
    if sys.platform == "linux" and not any(map(os.environ.get, DISPLAY_VARIABLES)):
        raise UserError("There is no display for the GUI. Use the other modes here.")
    from a3c_trader.desktop.window import show_window

    return show_window(
        Path(settings.run.home).absolute(), settings.get_explicit_values().get("language")
    )


def run_command(settings: Settings, stop: StopEvent, explicit_flags: set[str]) -> int:
    if settings.run.mode == "gui":
        return open_gui(settings)

    if settings.trains_in_process:
        from a3c_trader.training.worker_pool import start_workers

        start_workers(settings.budget.worker_count)  # during the imports below, and the loading
    from a3c_trader.console import configure_console_logging

    configure_console_logging()
    from a3c_trader.commands.dispatch import dispatch_command

    return dispatch_command(settings, stop, explicit_flags)


def main(arguments: Sequence[str] | None = None) -> int:
    # Processes are the parallelism here, and one BLAS thread makes results repeat to the bit.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = "1"
    try:
        with handle_stop_signals() as stop:
            settings, explicit_flags = parse_settings(
                sys.argv[1:] if arguments is None else arguments
            )
            # --mode trade checks the file itself, between its calls to the broker.
            if settings.run.stop_file and settings.run.mode != "trade":
                watch_stop_file(Path(settings.run.stop_file), stop)
            return run_command(settings, stop, explicit_flags)
    except (UserError, RunError) as error:
        print(f"Error: {decode_surrogates(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except OSError as error:
        print(f"Error: {error}. Check the disk's free space and permissions.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def run_program() -> NoReturn:
    speed_up_imports()
    ignore_broken_pipe()
    status = main()
    gc.freeze()  # the libraries' objects need not be collected on the way out
    sys.exit(status)


if __name__ == "__main__":
    run_program()
