"""The `tilewright` command."""

import argparse
import functools
import importlib.util
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from tilewright import __version__
from tilewright.bench import (
    gdn,
    kda,
    layer,
    linear,
    moe,
    passes,
    peers,
    server,
    serving,
    timing,
    training,
    vocoder,
)
from tilewright.bench.chart import draw_chart
from tilewright.bench.report import Report, collect, versions
from tilewright.bench.server.models import MODELS
from tilewright.bench.server.process import HOSTS, ServerError
from tilewright.bench.workloads import GATES, SERVED_SHAPES, SHAPES, errors, least_bytes, make_workload
from tilewright.kda.dispatch import PREFILL
from tilewright.kda.reference import log_decay
from tilewright.runtime.device import default_device, describe_device
from tilewright.selfcheck import SUITES, run_checks
from tilewright.selfcheck.kda import typical


class UsageError(Exception):
    """A mistake in the command line, which is shown without a traceback."""


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        status = int(args.command(args))
        sys.stdout.flush()
        return status
    except UsageError as error:
        parser.exit(2, f"tilewright: {error}\n")
    except torch.OutOfMemoryError:
        parser.exit(2, "tilewright: the GPU ran out of memory; free some, or choose smaller --shapes\n")
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail
        return 128 + signal.SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilewright", description="GPU kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{demo,info,bench}")
    backend = argparse.ArgumentParser(add_help=False)
    backend.add_argument("--backend", choices=["auto", *PREFILL.names], default="auto")

    about = "run a KDA prefill at Kimi-Linear's gate magnitudes, and check it"
    commands.add_parser("demo", parents=[backend], help=about, description=about).set_defaults(command=demo)
    about = "show versions, the device, and which backends can run on it"
    report = commands.add_parser("info", help=about, description=about)
    report.add_argument(
        "--check", action="store_true", help="also run every op's hard inputs on each backend"
    )
    report.set_defaults(command=info)

    bench = commands.add_parser("bench", help="check and time an op beside its peers")
    suites, output = bench.add_subparsers(required=True), argparse.ArgumentParser(add_help=False)
    output.add_argument("--output", type=Path, metavar="FOLDER", help="for the results; default: a new one")
    about = "KDA prefill, beside the memory floor and each installed peer"
    prefill = suites.add_parser("kda", parents=[backend, output], help=about, description=about)
    about = (
        "such as h8_2x4096, for 8 heads and 2 sequences, or the mix h8_64x1+1x4096; "
        "default: eight shapes on a GPU, one on a CPU"
    )
    prefill.add_argument("--shapes", nargs="+", type=_shape, metavar="SHAPE", help=about)
    about = f"default: all; {training.PER_HEAD} is Gated DeltaNet's, and only for --train"
    prefill.add_argument("--gates", nargs="+", choices=[*GATES, training.PER_HEAD], help=about)
    prefill.add_argument("--peers", nargs="*", choices=peers.PEERS, help="default: all that are installed")
    mode = prefill.add_mutually_exclusive_group()
    about = "time the calls that a server and transformers make; on a GPU, four more shapes by default"
    mode.add_argument("--served", action="store_true", help=about)
    about = "time forward and backward together, beside FLA and cuDNN; on a GPU, four shapes by default"
    mode.add_argument("--train", action="store_true", help=about)
    prefill.set_defaults(command=bench_kda)
    for name, module, about in (
        ("gdn", gdn, "Gated DeltaNet's prefill, decode and a Qwen3.5 layer, beside FlashInfer and FLA"),
        ("serving", serving, "KDA as servers call it: host time, decode, pools and short sequences"),
        ("layer", layer, "a whole Kimi-Linear layer and the ops around its KDA, beside transformers and FLA"),
        ("linear", linear, "linear layers in each weight format, beside cuBLAS and humming"),
        ("moe", moe, "mixtures of MXFP4 experts, beside triton_kernels and humming"),
        ("vocoder", vocoder, "convolutions, Snake and whole decoders, beside PyTorch"),
        ("passes", passes, "the compiler passes, beside the stock kernels"),
    ):
        suite = suites.add_parser(name, parents=[output], help=about, description=about)
        suite.set_defaults(command=bench_on_gpu, name=name, measure=module.measure)
    about = "live vLLM or SGLang servers with small random models, with and without the plugin"
    live = suites.add_parser("server", parents=[output], help=about, description=about)
    live.add_argument("--host", choices=HOSTS, default="vllm", help="default: vllm")
    live.add_argument("--models", nargs="+", choices=MODELS, help="default: all that the host can load")
    about = "more arguments for the stock server, such as --stock-args='--gdn-prefill-backend triton'"
    live.add_argument("--stock-args", type=shlex.split, default=[], metavar="ARGS", help=about)
    live.set_defaults(command=bench_server, name="server")
    return parser


def demo(args: argparse.Namespace) -> int:
    device = default_device()
    heads, tokens, dtype = (32, 8192, torch.bfloat16) if device.type == "cuda" else (4, 2048, torch.float32)
    workload = make_workload(heads, [tokens], "softplus", device, dtype)
    steepest = log_decay(workload.g.float(), workload.A_log, workload.dt_bias, None).min().item()
    print(
        f"KDA prefill of {tokens} tokens, {heads} heads, {dtype}, log decays down to {steepest:.0f} a token"
    )
    print(f"device   {describe_device(device).name}")
    print(f"backend  {_chosen_backend(args.backend, dtype)}", flush=True)
    _progress("Compiling any new kernels, and computing the float64 recurrence...")

    call = peers.tilewright(workload, args.backend)
    output_error, state_error = errors(call(), workload.solve()).values()
    print(f"error    output {output_error:.1e}, state {state_error:.1e} (worst head, against float64)")
    print(f"time     {timing.elapsed_us(call, device) / 1e3:.3f} ms")
    passed = max(output_error, state_error) <= kda.TOLERANCE
    print(f"{'PASSED' if passed else 'FAILED'}: the errors must be at most {kda.TOLERANCE:.0e}.")
    return int(not passed)


def info(args: argparse.Namespace) -> int:
    for name, version in versions().items():
        print(f"{name:12}{version}")
    device = describe_device(default_device())
    print(f"{'device':12}{device.name} ({device.arch})")
    for suite in SUITES:
        with default_device():
            problem = suite.typical()
        print(f"\n{suite.title}:")
        for backend in suite.dispatcher.backends:
            reason = backend.decline(problem, device)
            status = "chosen" if backend is suite.dispatcher.select(problem, device).backend else "available"
            print(f"  {backend.name:11}{f'unavailable: {reason}' if reason else status}")
    if not args.check:
        return 0
    print("\nHard inputs, against float64. Each kernel is compiled on first use:", flush=True)
    outcomes = run_checks(default_device(), lambda outcome: print(f"  {outcome}", flush=True))
    passed = sum(outcome.passed for outcome in outcomes)
    print(f"\n{passed} of {len(outcomes)} passed.")
    return int(passed < len(outcomes))


def bench_kda(args: argparse.Namespace) -> int:
    on_gpu = default_device().type == "cuda"
    _chosen_backend(args.backend, torch.bfloat16)
    offered, gates = (training.PEERS, [*GATES, training.PER_HEAD]) if args.train else (peers.PEERS, [*GATES])
    installed = [name for name in offered if on_gpu and peers.PEERS[name].installed()]
    chosen_peers = installed if args.peers is None else args.peers
    if others := [name for name in chosen_peers if name not in offered]:
        raise UsageError(f"{', '.join(others)}: --train takes no peers but {' and '.join(offered)}")
    if missing := [name for name in chosen_peers if name not in installed]:
        raise UsageError(f"{', '.join(missing)}: {'not installed' if on_gpu else 'peers need a GPU'}")
    if not set(args.gates or []) <= set(gates):
        raise UsageError(
            f"--gates {training.PER_HEAD} needs --train; `tilewright bench gdn` times that prefill"
        )
    run: Callable[..., Report]
    if args.train:
        run, defaults, files = training.run_benchmark, training.DEFAULT_SHAPES, ["training.json"]
    elif args.served:
        run = functools.partial(kda.run_benchmark, served=True)
        defaults, files = [*SHAPES, *SERVED_SHAPES], ["served.json"]
    else:
        run, defaults, files = kda.run_benchmark, [*SHAPES], ["kda.json", "kda.svg"]
    shapes = args.shapes or defaults[: None if on_gpu else 1]
    for shape in shapes:
        _require_memory(shape)
    paths = _new_files(args.output, *files)
    if "fla" in chosen_peers:
        _progress("FLA autotunes for some minutes on its first run.")
    report = run(shapes, args.gates or gates, chosen_peers, args.backend, _progress)
    return _publish(report, paths)


def _shape(name: str) -> str:
    try:
        least_bytes(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def _require_memory(shape: str) -> None:
    """On a CPU, running out of memory would kill the process without a word."""
    if default_device().type == "cuda":
        total = torch.cuda.mem_get_info()[1]
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (needed := least_bytes(shape)) > total:
        raise UsageError(f"{shape} needs at least {needed >> 30} GiB of memory, and there are {total >> 30}")


def bench_on_gpu(args: argparse.Namespace) -> int:
    device = default_device()
    if device.type != "cuda":
        raise UsageError(f"bench {args.name} needs a GPU")
    paths = _new_files(args.output, f"{args.name}.json")
    return _publish(collect(args.measure(device), _progress), paths)


def bench_server(args: argparse.Namespace) -> int:
    lacks = HOSTS[args.host].lacks
    models = args.models or [name for name in MODELS if name not in lacks]
    if refused := [name for name in models if name in lacks]:
        raise UsageError(f"{args.host} cannot load the random model {refused[0]}")
    if importlib.util.find_spec(args.host) is None:
        raise UsageError(f"bench server needs {args.host}, which is not installed")
    args.measure = lambda device: server.measure(device, args.host, models, args.stock_args)
    try:
        return bench_on_gpu(args)
    except ServerError as error:
        raise UsageError(error) from error


def _publish(report: Report, paths: list[Path]) -> int:
    """Returns the exit status, which is 1 if any of Tilewright's results is not right."""
    print(report.to_markdown())
    for path in paths:
        path.write_text(draw_chart(report) if path.suffix == ".svg" else report.to_json(), encoding="utf-8")
        _progress(f"Wrote {path}.")
    return int(any(x.status != "ok" for row in report.rows for x in [*row.results.values()][: row.ours]))


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _new_files(folder: Path | None, *names: str) -> list[Path]:
    """Fails now rather than after minutes of timing."""
    folder = folder or Path(time.strftime("tilewright-bench-%Y%m%d-%H%M%S"))
    paths = [folder / name for name in names]
    if taken := [path for path in paths if path.exists()]:
        raise UsageError(f"{taken[0]} exists already; choose another --output")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create {folder}: {error.strerror}") from error
    return paths


def _chosen_backend(requested: str, dtype: torch.dtype) -> str:
    with default_device() as device:
        problem = typical(dtype)
    try:
        return PREFILL.select(problem, describe_device(device), requested).backend.name
    except ValueError as error:
        raise UsageError(error) from error
