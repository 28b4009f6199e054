"""`machinear backup`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.cli import output


def backup(
    store: Annotated[Path, Parameter(help="The monitor's store. The monitor may be running.")],
    destination: Annotated[Path, Parameter(help="A new or empty directory, which becomes a complete store.")],
    /,
) -> None:
    """Copy a monitor's store consistently. To restore, copy the backup to the store's path in the same way."""
    from machinear.monitor.store.backup import back_up_store

    back_up_store(store, destination)
    output.print_written_paths(destination)
