"""The commands that train models."""

from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_cache_path

from cl33 import paths
from cl33.bundle.files import read_toml, write_text
from cl33.bundle.outputs import check_outputs
from cl33.cli.common import Device, TextColumn, TokenizerName, say
from cl33.errors import AuditError


def train(
    recipe: Annotated[
        Path,
        typer.Argument(help="A recipe, or a corpus: a folder, a file or a dataset on the Hub."),
    ],
    folder: Annotated[Path, typer.Argument(help="Where the bundle's files go.")],
    device: Device = "cpu",
    work: Annotated[Path | None, typer.Option(help="For downloads and resumable state.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Train over existing files.")] = False,
    settings: Annotated[
        Path | None, typer.Option("--recipe", help="Train a corpus by this recipe.")
    ] = None,
    start: Annotated[
        Path | None, typer.Option("--from", metavar="CKPT", help="Go on from this checkpoint.")
    ] = None,
    added_tokens: Annotated[
        list[str] | None, typer.Option("--add-token", help="Add a token. It may be repeated.")
    ] = None,
    text_column: TextColumn = None,
    tokenizer: TokenizerName = None,
    design: Annotated[
        str | None, typer.Option(help="whole, no_tower, identity_scan or plain.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32 - 1, help="Default: the recipe's.")
    ] = None,
    save_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep a checkpoint every N steps.")
    ] = None,
    safetensors: Annotated[
        bool, typer.Option("--safetensors", help="Write the weights as safetensors.")
    ] = False,
) -> None:
    """Train a model and its probe, and cut its slices. After a kill, run it again to carry on."""
    from cl33.train.destination import Destination
    from cl33.train.recipe import read_recipe
    from cl33.train.sources import require_local_files

    if tokenizer and Path(tokenizer).exists():  # In a recipe, a path is relative to that file.
        tokenizer = str(Path(tokenizer).absolute())
    changes = {"tokenizer": tokenizer, "design": design, "seed": seed}
    going_on = {"from": start and start.absolute(), "added_tokens": added_tokens or None}
    found = read_recipe(recipe, settings, text_column, **changes, **going_on)
    work, home = work or user_cache_path("cl33"), (settings or recipe).parent
    to = Destination(folder, replace, save_every, safetensors)
    to.check(found, *work.glob("probe-*"), start=found.start and home / found.start)
    require_local_files(found.sources, home)
    from cl33.train.pipeline import Training

    Training(to, work, device, say).run(found, home)
    say(f"next: cl33 freeze {folder}")


def controls(
    results: Annotated[Path, typer.Argument(help="The JSON file to write.")],
    recipe: Annotated[Path, typer.Option(help="Default: ours.")] = paths.CONTROLS_RECIPE,
    device: Device = "cpu",
    work: Annotated[Path | None, typer.Option(help="For downloads and resumable state.")] = None,
    save: Annotated[Path | None, typer.Option(help="Keep each run here, ready to freeze.")] = None,
) -> None:
    """Train R0, R1, R2 and a plain transformer on equal budgets. After a kill, run it again."""
    from cl33.train.recipe import ControlsRecipe
    from cl33.train.sources import require_local_files
    from cl33.train.staging import exclusive

    _check_results(results)
    require_local_files(read_toml(recipe, ControlsRecipe).sources, recipe.parent)
    from cl33.studies.training_controls import compare_designs

    with exclusive((work or user_cache_path("cl33")) / "controls"):
        found = compare_designs(recipe, device, work, say, save)
        write_text(results, found.model_dump_json(indent=1) + "\n")


def tasks(
    results: Annotated[Path, typer.Argument(help="The JSON file to write.")],
    recipe: Annotated[Path, typer.Option(help="Default: ours.")] = paths.TASK_RECIPE,
    device: Device = "cpu",
    work: Annotated[Path | None, typer.Option(help="For resumable state.")] = None,
    save: Annotated[Path | None, typer.Option(help="Keep the first navigation model here.")] = None,
) -> None:
    """Train tiny models to navigate, recall pairs or look back. After a kill, run it again."""
    from cl33.studies.task_files import TaskRecipe
    from cl33.train.staging import exclusive

    _check_results(results)
    read_toml(recipe, TaskRecipe)
    from cl33.studies.tasks import run_tasks

    with exclusive((work or user_cache_path("cl33")) / "tasks"):
        found = run_tasks(recipe, device, work, say, save)
        write_text(results, found.model_dump_json(indent=1) + "\n")


def _check_results(results: Path) -> None:
    if results.suffix != ".json":
        raise AuditError(f"{results}: name a JSON file for the results; a recipe goes in --recipe")
    # Our own results are in the project's manifest, and these commands are how they are remade.
    is_ours = results.resolve().parent == paths.RECIPES.resolve()
    check_outputs([results], may_be_listed=is_ours)
