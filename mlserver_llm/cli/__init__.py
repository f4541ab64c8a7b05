"""The `mlserver-llm` command: one module for each subcommand."""

import click

from mlserver_llm.cli.bench import bench
from mlserver_llm.cli.convert import convert


@click.group(commands=[bench, convert])
@click.version_option(package_name="mlserver-llm")
def main() -> None:
    """Tools for the mlserver-llm runtime."""
