"""Where a worker or a setting came from. The files of each owner are a source of their own, stored as `file:OWNER`."""

from corral.domain.specs import API_SOURCE, DEPLOYMENT_SOURCE, FILE_SOURCE, KUBERNETES_SOURCE, UP_SOURCE

#: Their workers have short-lived addresses, so no file exports or adopts them.
TRANSIENT_SOURCES = (UP_SOURCE, KUBERNETES_SOURCE, DEPLOYMENT_SOURCE)


def file_source(owner: str | None) -> str:
    return f"{FILE_SOURCE}:{owner}" if owner else FILE_SOURCE


def kind_of(source: str) -> str:
    return source.partition(":")[0]


def owner_of(source: str) -> str | None:
    return source.partition(":")[2] or None


def is_file(source: str) -> bool:
    return kind_of(source) == FILE_SOURCE


def describe(source: str) -> str:
    return f"{FILE_SOURCE} of {owner}" if (owner := owner_of(source)) else source


def whose(source: str) -> str:
    return f"the owner {owner}" if (owner := owner_of(source)) else "a fleet file with no owner"


def after_edit(source: str) -> str:
    """A setting that is edited by hand stays its team's, or another team could then take it."""
    return source if owner_of(source) else API_SOURCE


def edit_warning(name: str, source: str) -> str | None:
    """For a change by hand."""
    file = f"{owner}'s fleet file" if (owner := owner_of(source)) else "a fleet file"
    return f"{name} is declared in {file}, and the next apply of that file undoes this" if is_file(source) else None
