"""The program's entry point: it maps errors to exit statuses."""

import atexit
import gc
import sys
import traceback

from evoslide import progress
from evoslide.cli.commands import app
from evoslide.cli.output import EXIT_BUG, EXIT_REFUSED
from evoslide.utils.errors import EvoslideError
from evoslide.utils.termination import exit_on_termination


def _skip_final_garbage_collection() -> None:
    """Freeze all objects, since collecting those of every library takes tenths of a second."""
    if "triton" not in sys.modules:  # torch loads it, and it would print each of its objects as a leak
        gc.freeze()


def main() -> None:
    atexit.register(_skip_final_garbage_collection)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with exit_on_termination(), progress.shown():
        try:
            app(prog_name="evoslide")
        except EvoslideError as error:
            progress.log_message(f"Error: {error}")
            sys.exit(EXIT_REFUSED)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            progress.log_message(f"Error: {cause}. Check the path, its permissions and the free space.")
            sys.exit(EXIT_REFUSED)
        except MemoryError:
            progress.log_message("Error: out of memory. Lower --jobs, or use a machine with more.")
            sys.exit(EXIT_REFUSED)
        except Exception:
            progress.log_message(traceback.format_exc().rstrip())
            progress.log_message("This is a bug in evoslide. Please report it with the lines above.")
            sys.exit(EXIT_BUG)
