"""`dtf test`."""

import click

from dtf.cli.launch import launch


@click.command()
@click.option("-n", "ranks", type=click.IntRange(min=1), metavar="N", help="Default: one for each GPU, or 2.")
@click.option("--data", type=click.Path(exists=True, file_okay=False), help="A folder with MNIST's files.")
@click.option("--offline", is_flag=True, envvar="DTF_OFFLINE", help="Do not try to download MNIST.")
@click.option("--steps", type=click.IntRange(min=20), default=200, metavar="N", help="Default: 200.")
def test(ranks: int | None, data: str | None, offline: bool, steps: int) -> None:
    """Check that training works here, with a small MLP on MNIST.

    It fails unless the loss falls and all ranks end with the same weights.
    """
    words = ["-n", str(ranks)] if ranks else ["--cpu-ranks", "2"]
    words += ["-m", "dtf.examples.mlp", "--steps", str(steps)]
    words += ["--data", data] if data else []
    words += ["--offline"] if offline else []
    launch(words, prog_name="dtf test")
