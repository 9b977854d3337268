"""The `enginesmith` command. Each command imports its work when it runs, so that --help stays quick."""

from __future__ import annotations

import shlex
import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

import enginesmith
from enginesmith.core.errors import EnginesmithError, brief, file_trouble

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the config.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show each step's progress, and tracebacks.")]
Force = Annotated[bool, typer.Option("--force", help="Rebuild everything, whatever the cache holds.")]
Names = list[str] | None


def _version(asked: bool) -> None:
    if asked:
        print(f"enginesmith {enginesmith.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Take an unedited PyTorch model to verified, benchmarked TensorRT, OpenVINO and ONNX Runtime engines."""


def is_verbose() -> bool:
    return bool({"--verbose", "-v"} & set(sys.argv))


def config_path(given: Path) -> Path:
    """A bare name is also looked up in configs/."""
    shipped = Path("configs") / given
    return shipped if not given.exists() and shipped.exists() else given


@app.command()
def deploy(
    config: Path,
    out: Annotated[Path | None, typer.Option(help="The output folder (default: build/<name>).")] = None,
    overrides: Overrides = None,
    target: Annotated[Names, typer.Option(help="Only this target. May be repeated.")] = None,
    require: Annotated[Names, typer.Option(help="Make an optional target required.")] = None,
    force: Force = False,
    verbose: Verbose = False,
) -> None:
    """Export, check, rewrite, build, verify and benchmark."""
    from enginesmith.config.reading import read_config

    settings = read_config(config_path(config), overrides or ())

    from enginesmith.cli import console
    from enginesmith.stages import deploy

    out = out or Path("build") / settings.name
    result = deploy.deploy(settings, out, target or (), require or (), force, console.LiveProgress(is_verbose()))
    console.show_report(result.report, result.folder, out)
    raise typer.Exit(result.exit_status)


@app.command()
def refit(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    checkpoint: Path,
    out: Annotated[Path | None, typer.Option(help="The output folder (default: DIR itself).")] = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Put a checkpoint's weights into a folder's engines, with no export, and verify them anew."""
    from enginesmith.cli import refit

    raise typer.Exit(refit.run(folder, checkpoint, out, overrides or [], is_verbose()))


@app.command()
def check(
    model: Annotated[Path, typer.Argument(metavar="CONFIG|MODEL.onnx")],
    backend: Annotated[
        Names, typer.Option(metavar="B[@VERSION]", help="Check for this backend. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON, and nothing else.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 for any gap, even one with a rewrite.")] = False,
    trials: Annotated[
        bool, typer.Option(help="Ask installed runtimes about nodes that the matrix does not know.")
    ] = True,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """List each backend's operator gaps, and build nothing."""
    from enginesmith.cli import check

    status = check.run(config_path(model), backend or [], overrides or [], as_json, strict, trials, is_verbose())
    raise typer.Exit(status)


@app.command()
def init(
    source: Annotated[str, typer.Argument(help="Such as timm:resnet18, hf:ID, model.py:build or model.onnx.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The config to write (default: <model>.yaml).")
    ] = None,
    trust_checkpoint: Annotated[
        bool, typer.Option("--trust-checkpoint", help="Load an Ultralytics checkpoint with your own classes in it.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Write a config for a model."""
    from enginesmith.cli import init

    init.run(source, out, is_verbose(), trust_checkpoint)


@app.command()
def bench(
    path: Annotated[Path, typer.Argument(metavar="DIR|ARTIFACT")],
    target: Annotated[Names, typer.Option(help="Only this target. May be repeated.")] = None,
    require: Annotated[Names, typer.Option(help="Fail unless this target runs here.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cuda:1.")] = None,
    seconds: Annotated[float | None, typer.Option(help="The least time for each measurement.")] = None,
    batch: Annotated[list[int] | None, typer.Option(help="A batch size to time. May be repeated.")] = None,
    shape: Annotated[Names, typer.Option(metavar="NAME=1x3x224x224", help="For an artifact's dynamic input.")] = None,
    backend: Annotated[str | None, typer.Option(help="For an artifact (default: by its suffix).")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write every host's timings to this file.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Only set the hosts' stored results side by side.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Build what is missing, verify and measure on this host, with no model code."""
    from enginesmith.cli import bench

    options = bench.options_for(path, {"seconds": seconds, "batches": batch or None})
    if compare:
        bench.show(bench.every_host(path), csv)
    elif path.is_dir():
        raise typer.Exit(bench.of_folder(path, options, target or [], require or [], device, csv))
    else:
        bench.of_file(path, options, shape or [], backend, device, csv)


@app.command()
def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Photographs or folders of them; or texts, or files of them.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="The folder for drawings (default: predictions, or none with --json).")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answers as JSON, and nothing else.")] = False,
    target: Annotated[str | None, typer.Option(help="Default: the fastest that runs here.")] = None,
    allow_stand_ins: Annotated[bool, typer.Option("--allow-stand-ins", help="Run one that is unfit to ship.")] = False,
    verbose: Verbose = False,
) -> None:
    """Run an engine on photographs or texts, and draw what it finds."""
    from enginesmith.cli import predict

    predict.run(folder, files, out, as_json, target, allow_stand_ins)


@app.command()
def explain(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    target: Annotated[str | None, typer.Option(help="Default: the recommended one.")] = None,
    top: Annotated[int, typer.Option(help="How many of the slowest layers to show.")] = 15,
    verbose: Verbose = False,
) -> None:
    """Find the first layer where an engine leaves the exported graph, and where its time goes."""
    from enginesmith.cli import explain

    raise typer.Exit(explain.run(folder, target, top))


@app.command()
def nightly(
    plan: Path,
    force: Force = False,
    accept: Annotated[bool, typer.Option("--accept", help="Make tonight's verified engines the new baseline.")] = False,
    verbose: Verbose = False,
) -> None:
    """Deploy every config of a plan, gate the engines against the promoted ones, and promote those that pass."""
    from enginesmith.cli import nightly

    raise typer.Exit(nightly.nightly(config_path(plan), force, accept, is_verbose()))


@app.command()
def history(
    where: Annotated[Path, typer.Argument(metavar="[PLAN|STORE]")] = Path("nightly.yaml"),
    config: Annotated[str | None, typer.Option(help="Only the config of this name.")] = None,
    compare: Annotated[tuple[int, int] | None, typer.Option(help="Set two nights side by side.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the rows to this file.")] = None,
    verbose: Verbose = False,
) -> None:
    """List the nights' results."""
    from enginesmith.cli import nightly

    nightly.history(config_path(where), config, compare, csv)


@app.command()
def package(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    out: Annotated[Path, typer.Option(help="The model repository to add to.")] = Path("models"),
    server: Annotated[str, typer.Option(help="triton, or ovms for OpenVINO Model Server.")] = "triton",
    target: Annotated[str | None, typer.Option(help="Default: the fastest that the server takes.")] = None,
    allow_stand_ins: Annotated[
        bool, typer.Option("--allow-stand-ins", help="Package an engine that is unfit to ship.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Write a verified engine in a model server's layout."""
    from enginesmith.report import serving

    manifest = serving.package(folder, out, server.lower(), target, allow_stand_ins)
    print(f"wrote {manifest.target} to {out / manifest.name}")
    if manifest.server_flags:
        print(f"start the server with: {shlex.join(manifest.server_flags)}")
    for note in manifest.notes:
        print(f"warning: {note}")


@app.command()
def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Build, verify and time a small model on every path of this host.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="The self-test's result (default: enginesmith-self-test.json).")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Show what this host can build and run, and why not."""
    if self_test:
        from enginesmith.cli.self_test import run

        raise typer.Exit(run(out, is_verbose()))
    if out:
        raise typer.BadParameter("only --self-test writes a file", param_hint="--out")

    from enginesmith.cli import doctor

    doctor.run()


@app.command()
def cache(
    prune: Annotated[bool, typer.Option("--prune", help="Remove entries that were not used for 14 days.")] = False,
    older_than: Annotated[float | None, typer.Option(metavar="DAYS", help="Prune by this age instead.")] = None,
    max_size: Annotated[
        str | None, typer.Option(help="Prune the least recently used down to this, such as 20GB.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Show the cache, or prune it."""
    from enginesmith.cli import cache

    cache.run(prune, older_than, max_size)


def main() -> None:
    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        from enginesmith.report.secrets import redact

        if is_verbose():
            traceback.print_exc()
        if isinstance(error, OSError):
            error = EnginesmithError(file_trouble(error))
        elif not isinstance(error, EnginesmithError):
            error = EnginesmithError(f"unexpected {brief(error)}. This is a bug; --verbose shows where")
        print(f"error: {redact(str(error))}", file=sys.stderr, flush=True)
        sys.exit(error.exit_status)
