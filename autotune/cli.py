"""The `fused-ops` command."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from fused_ops_autotune import auditing, checking, machine
from fused_ops_autotune.benchmarking import allocator, model_budgets, model_memory, model_steps, models
from fused_ops_autotune.benchmarking import command as benchmarking
from fused_ops_autotune.benchmarking.sweep import command as sweeping
from fused_ops_autotune.benchmarking.sweep.matchups import INTERFACES, SIZES
from fused_ops_autotune.cases import shape_files, workloads
from fused_ops_autotune.chips import CHIPS, chip
from fused_ops_autotune.compilers.jobs import MissingCompiler
from fused_ops_autotune.info import print_info
from fused_ops_autotune.running import command as running
from fused_ops_autotune.running.settings import Settings
from fused_ops_autotune.tuning import command as tuning

import fused_ops
from fused_ops import ArgumentError
from fused_ops.patching.budget import bytes_in

app = typer.Typer(
    help="Run a script on the kernels of fused_ops, or check, time, tune and audit them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its boxes leave the help of `bench` a fifth of 80 columns
    pretty_exceptions_enable=False,
)

Op = Annotated[str | None, typer.Option(metavar="NAME", help="Only this operator, such as ada_layer_norm or adam.")]
Workload = Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's shapes, such as flux1.")]
Dtype = Annotated[str | None, typer.Option(metavar="D", help="float32, float16, bfloat16 or int32.")]
Shape = Annotated[str | None, typer.Option(metavar="BxSxH", help="This shape. For a list operator, B tensors of SxH.")]
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", dir_okay=False, help="Save the results.")]
Budget = Annotated[float | None, typer.Option(metavar="SECONDS", min=0, help="Start nothing new after this long.")]
Shapes = Annotated[Path | None, typer.Option(metavar="FILE", help="The calls that FUSED_OPS_RECORD noted.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fused-ops {fused_ops.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _exit(passed: bool) -> None:
    raise typer.Exit(0 if passed else 1)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A path, or with -m the name of a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGUMENT]...", help="For the script.")] = None,
    is_a_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    checkpoint_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Checkpoint each block, and keep up to this much, such as 6GiB.")
    ] = None,
    optimizers: Annotated[
        bool, typer.Option("--optimizers", help="Put ours in place of torch's AdamW and bitsandbytes' AdamW8bit.")
    ] = False,
) -> None:
    """Run a script as python would, with its denoisers patched, and report what was fused."""
    nbytes = None if checkpoint_budget is None else bytes_in(checkpoint_budget)
    running.run(script, arguments or [], is_a_module, Settings(optimizers, nbytes, first_process=os.getpid()))


@app.command()
def info() -> None:
    """Show versions, devices, each device's backend and why, and the tuned tables in force."""
    print_info()


@app.command()
def check(op: Op = None, verbose: Annotated[bool, typer.Option("--verbose", help="Show every case.")] = False) -> None:
    """Run every operator against float64. Fails on a miss, or if no kernel could run."""
    _exit(checking.check(op, verbose))


@app.command()
def bench(
    op: Op = None,
    workload: Workload = None,
    dtype: Dtype = None,
    shape: Shape = None,
    shapes: Shapes = None,
    kind: Annotated[str | None, typer.Option(metavar="rows|lists", help="Only the operators of this kind.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A few cases, without the slowest peers.")] = False,
    with_compile: Annotated[bool, typer.Option("--compile/--no-compile", help="Time torch.compile too.")] = True,
    budget: Budget = None,
    json_path: Json = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Draw the results.")] = None,
    compare: Annotated[Path | None, typer.Option(metavar="OLD.json", help="Show what changed since this run.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Time whole steps: {', '.join(models.NAMES)}.")
    ] = None,
    blocks: Annotated[int, typer.Option(min=1, help="Transformer blocks in the --model.")] = 2,
    memory: Annotated[bool, typer.Option("--memory", help="The --model's peak memory with each optimizer.")] = False,
    budgets: Annotated[
        bool, typer.Option("--budgets", help="The --model's LoRA step at each checkpoint budget.")
    ] = False,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Time every public call on every kind of input, and list the worst.")
    ] = False,
    interface: Annotated[
        str | None, typer.Option(metavar="A,B", help=f"In the --sweep, only some of: {', '.join(INTERFACES)}.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="A,B", help=f"In the --sweep, only some of: {', '.join(SIZES)}.")
    ] = None,
    worst: Annotated[
        int | None, typer.Option(metavar="N", min=1, help=f"The --sweep lists this many, or {sweeping.DEFAULT_WORST}.")
    ] = None,
) -> None:
    """Time the operators beside eager PyTorch, torch.compile and torch's own fused operators."""
    seconds = float("inf") if budget is None else budget
    machine.avoid_cudnn_attention()
    if sweep:
        foreign = workload, dtype, shape, shapes, kind, plot, compare, model
        if any(option is not None for option in foreign) or quick or memory or budgets:
            raise ArgumentError(
                "--sweep goes only with --op, --interface, --size, --no-compile, --worst, --budget and --json"
            )
        chosen = sweeping.select(op, interface, size, with_compile)
        _exit(sweeping.sweep(chosen, worst=worst or sweeping.DEFAULT_WORST, budget=seconds, json_path=json_path))
    if (interface, size, worst) != (None, None, None):
        raise ArgumentError("--interface, --size and --worst need --sweep")
    if model is not None:
        others = op, workload, dtype, shape, shapes, kind, compare, budget, None if budgets else plot
        if any(option is not None for option in others) or (memory and budgets):
            raise ArgumentError(
                "--model goes only with --blocks, --no-compile, --json, and --memory or --budgets --plot"
            )
        if budgets:
            model_budgets.run(model, blocks, with_compile, json_path, plot)
        elif memory:
            model_memory.run(model, blocks, json_path)
        else:
            model_steps.run(model, blocks, with_compile, json_path)
        return
    if memory or budgets:
        raise ArgumentError(f"--{'memory' if memory else 'budgets'} needs a --model")
    if shapes is None:
        cases = workloads.select(op, workload, dtype, shape)
    else:
        cases = shape_files.select(shapes, op, workload, dtype, shape)
    accurate = benchmarking.bench(
        workloads.only_kind(cases, kind),
        keep_sizes=shape is not None or shapes is not None,
        quick=quick,
        with_compile=with_compile,
        budget=seconds,
        json_path=json_path,
        plot=plot,
        compare=compare,
    )
    _exit(accurate)


@app.command()
def tune(
    op: Op = None,
    shape: Shape = None,
    dtype: Dtype = None,
    workload: Workload = None,
    shapes: Shapes = None,
    budget: Budget = tuning.DEFAULT_BUDGET,
    retune: Annotated[bool, typer.Option("--retune", help="Tune again what is already tuned.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="List every dropped candidate, and why.")] = False,
    target: Annotated[
        str | None, typer.Option(metavar="T", help="An Ascend that is not here, such as Ascend910B2. Nothing is timed.")
    ] = None,
) -> None:
    """Find the fastest block configs for this device, and save them. Ctrl-C keeps what is finished."""
    tuning.tune(op, shape, dtype, workload, shapes, budget, retune, verbose, target)


@app.command()
def audit(
    target: Annotated[str, typer.Option(metavar="T", help=", ".join(CHIPS))],
    op: Op = None,
    workload: Workload = None,
    part: Annotated[str, typer.Option(metavar="K/N", help="Only every Nth compilation, from the Kth.")] = "1/1",
    json_path: Json = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show every compilation.")] = False,
) -> None:
    """Compile every launch for a chip, with no device, and inspect the code. Fails on a miss."""
    _exit(auditing.audit(chip(target), op, workload, part, json_path, verbose))


def _restart_with_one_allocator() -> None:
    """Gives both sides of `bench` the same memory. torch and glibc read these variables only as they start."""
    if sys.argv[1:2] == ["bench"] and (missing := allocator.missing_variables()):
        os.execve(sys.executable, sys.orig_argv, os.environ | missing)


def main() -> None:
    _restart_with_one_allocator()
    if sys.argv[1:2] != ["run"]:  # whose script gets the variables that it would get from python
        machine.pin_triton_cache()
        gc.freeze()  # `bench` and `tune` collect before each case, and would visit all that the imports left
    try:
        app(prog_name="fused-ops")
    except (ArgumentError, MissingCompiler, OSError) as error:
        print(f"fused-ops: {error}", file=sys.stderr)
        sys.exit(2)
