import resource

import click

from benchmarks.routing.cpu import cpu
from benchmarks.routing.memory import memory
from benchmarks.routing.overload import overload
from benchmarks.routing.replay import replay
from benchmarks.routing.routers import processes, routers
from benchmarks.routing.scale import scale
from benchmarks.routing.teams import teams


@click.group(
    commands=[replay, routers, processes, cpu, scale, memory, overload, teams], context_settings={"show_default": True}
)
def main() -> None:
    """Measure the router, as a real process, beside SMG."""
    # An open stream takes two of the router's descriptors, and it inherits this limit.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


if __name__ == "__main__":
    main()
