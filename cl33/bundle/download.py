"""Downloads from the Hub into its shared cache, and explains each failure in one line."""

import errno
from pathlib import Path
from typing import Any

from cl33.bundle.files import copy_file
from cl33.bundle.ledger import Release
from cl33.bundle.manifest import MANIFEST
from cl33.bundle.outputs import check_outputs, not_copies
from cl33.bundle.tree import Tree
from cl33.errors import AuditError, first_line

BY_HAND = "copy the release to a folder and pass --bundle DIR"
NO_SUCH_FILE = "the Hub has no such repository, revision or file (404); check the name"
OFFLINE = "offline mode is on and the file is not cached; unset HF_HUB_OFFLINE"


class Absent(AuditError):
    """The file is not on the Hub, or not cached while offline, so the caller may try another."""


def explain(error: BaseException) -> str:
    """Finds the reason among an error's causes. A 403, a 404 and offline mode share one class."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            return f"the Hub refused access ({status}); check the name, your network and HF_TOKEN"
        if status == 404:
            return NO_SUCH_FILE
        if status and status >= 400:
            return f"the Hub answered {status}; try again later"
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or (
            "No space left" in str(cause)
        ):
            return "the disk is full; free some space, or point HF_HOME at another disk"
        if type(cause).__name__ == "OfflineModeIsEnabled":
            return OFFLINE
        if "Consistency check failed" in str(cause) or "complete message body" in str(cause):
            return "the download was cut off; run again"
    if any(type(cause).__name__.startswith(("Connect", "Read", "Proxy")) for cause in causes):
        return f"the Hub cannot be reached ({first_line(causes[-1])}); check your network"
    return first_line(causes[-1])


def hub_file(repository: str, name: str, **options: Any) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, **options))
    except Exception as error:  # The client raises OSError, ValueError and its HTTP errors.
        cause = explain(error)
        is_absent = cause in (NO_SUCH_FILE, OFFLINE) or options.get("local_files_only")
        kind = Absent if is_absent else AuditError
        raise kind(f"{repository}: cannot download {name}: {cause}") from error


def pinned_tree(release: Release, force: bool = False) -> Tree:
    """Returns the pinned revision with our own hashes. Each file is downloaded on first use."""
    paths: dict[str, Path] = {}
    failures: list[str] = []

    def locate(name: str) -> Path:
        if name not in paths:
            try:
                # After one failure only the cache is asked, so that a dead network costs one wait.
                paths[name] = hub_file(
                    release.repository,
                    name,
                    revision=release.revision,
                    force_download=force,
                    local_files_only=bool(failures),
                )
            except AuditError as error:
                failures.append(f"{error}, or {BY_HAND}")
                raise AuditError(failures[0]) from error
        return paths[name]

    pins = {MANIFEST: release.manifest, **release.files}
    return Tree(
        {name: pin.sha256 for name, pin in pins.items()},
        locate,
        sizes={name: pin.bytes for name, pin in pins.items()},
        cure="download it again with cl33 fetch --force",
    )


def fetch(release: Release, revision: str | None = None, force: bool = False) -> Tree:
    """Downloads the whole release. An unpinned revision is checked by its own manifest."""
    if revision in (None, release.revision):
        tree = pinned_tree(release, force)
        for name in tree.hashes:
            tree.folder = tree.locate(name).parents[name.count("/")]
        return tree
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(release.repository, revision=revision, force_download=force)
    except Exception as error:
        raise AuditError(f"{release.repository} at {revision}: {explain(error)}") from error
    return Tree.of_folder(Path(folder))


def copy_out(snapshot: Path, folder: Path) -> None:
    """Copies the files that the snapshot links to. It never overwrites a file of the user's."""
    files = (path for path in snapshot.rglob("*") if path.is_file())
    wanted = not_copies(folder, (str(path.relative_to(snapshot)) for path in files), snapshot)
    check_outputs(wanted, if_exists="it has other bytes, so move it away first")
    for path in wanted:
        copy_file(snapshot / path.relative_to(folder), path)
