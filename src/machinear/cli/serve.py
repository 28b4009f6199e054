"""`machinear serve`."""

import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.cli.options import add_acquisition_options
from machinear.cli.output import print_text
from machinear.core import require_extra

_SIGNAL_POLL_S = 0.5  # Windows delivers Ctrl+C only between waits.


@add_acquisition_options
def serve(
    directory: Annotated[Path, Parameter(help="A directory of recordings, or a monitor's store.")],
    /,
    *,
    port: Annotated[int, Parameter(help="The port to listen on; 0 takes any free one.")] = 8000,
    host: Annotated[str, Parameter(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[str | None, Parameter(help="A secret that all users share.", env_var="MACHINEAR_TOKEN")] = None,
    tokens: Annotated[
        Path | None, Parameter(help='A TOML file with a line name = "token" for each user, for the audit trail.')
    ] = None,
) -> None:
    """Listen, label, train and watch in a browser."""
    require_extra("web", "fastapi", "uvicorn")
    from machinear.web.auth.sessions import read_named_tokens
    from machinear.web.server import serving

    named_tokens = read_named_tokens(tokens) if tokens else None
    stop_event = threading.Event()
    with serving(directory, host=host, port=port, token=token, tokens=named_tokens) as address:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        print_text(f"Serving {directory} at {address} (Ctrl+C stops it)")
        sys.stdout.flush()
        while not stop_event.wait(_SIGNAL_POLL_S):
            pass
