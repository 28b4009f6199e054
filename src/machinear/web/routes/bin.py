"""The recycle bin."""

from http import HTTPStatus

from fastapi import APIRouter

from machinear.core import Row
from machinear.web.routes import WorkspaceDependency
from machinear.web.workspace import recycle_bin

router = APIRouter(tags=["Bin"], prefix="/bin")


@router.get("")
def list_entries(workspace: WorkspaceDependency) -> list[Row]:
    """List the recordings, models and labels that were deleted or `replaced`, newest first."""
    return recycle_bin.list_entries(workspace)


@router.post("/{id}/restore")
def restore_entry(id: str, workspace: WorkspaceDependency) -> Row:
    """Restore an entry, and return its `name`. A model or labels that replaced it go into the bin.

    A recording whose name is taken gets a number.
    """
    return recycle_bin.restore_entry(workspace, id)


@router.delete("/{id}", status_code=HTTPStatus.NO_CONTENT)
def erase_entry(id: str, workspace: WorkspaceDependency) -> None:
    """Delete an entry permanently."""
    recycle_bin.erase_entry(workspace, id)
