"""The `mlserver-llm` command: one module for each subcommand."""

import click

from mlserver_llm.cli.bench import bench


@click.group(commands=[bench])
@click.version_option(package_name="mlserver-llm")
def main() -> None:
    """Tools for the mlserver-llm runtime."""
