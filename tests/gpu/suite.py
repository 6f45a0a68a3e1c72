"""Repeats dio's claims in front of vLLM. Correctness decides a step; speed is only printed."""

import argparse
import asyncio
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import step_admission
import step_crowd
import step_flood
import step_kill
import step_readings
import step_sleep
import step_timings
from children import ROOT, Launcher
from machines import Machine, Simulated, find_machine
from replicas import Fleet
from rig import Rig
from verdicts import Failed, Report

# Steps that share engines are neighbours, since a start takes a minute or two.
STEPS: dict[str, Callable[[Rig], Awaitable[None]]] = {
    "timings": step_timings.run,
    "flood": step_flood.run,
    "admission": step_admission.run,
    "readings": step_readings.run,
    "crowd": step_crowd.run,
    "sleep": step_sleep.run,
    "kill": step_kill.run,
    "crowd-host": step_crowd.run_with_host_memory,
}
LONGEST_STEP_S = 30 * 60


def arguments() -> argparse.Namespace:
    steps = "\n".join(f"  {name:12}{step.__doc__}" for name, step in STEPS.items())
    parser = argparse.ArgumentParser(
        prog="run.sh",
        description=__doc__,
        epilog=f"steps:\n{steps}\n\nVLLM_PYTHON names the Python that has vLLM [python3].\n"
        "The exit code is 1 if a step failed, and 2 if none could begin.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("dio", type=Path, help="the binary; a release build, for true timings")
    parser.add_argument("steps", nargs="*", metavar="STEP", help="in the order given [all]")
    parser.add_argument("--simulated", action="store_true", help="use `dio mock` in place of vLLM")
    parser.add_argument("--short", action="store_true", help="keep up each load for 3/5 as long")
    parser.add_argument(
        "--results",
        type=Path,
        metavar="FOLDER",
        default=ROOT / "target/gpu" / time.strftime("%Y%m%d-%H%M%S"),
        help="for the report, the logs and every request's times [target/gpu/DATE]",
    )
    given = parser.parse_intermixed_args()
    if unknown := [name for name in given.steps if name not in STEPS]:
        parser.error(f"{unknown[0]} is no step; there are {', '.join(STEPS)}")
    if not given.dio.is_file() or not os.access(given.dio, os.X_OK):
        parser.error(f"{given.dio} is no program")
    return given


async def run_steps(rig: Rig, names: list[str]) -> None:
    for name in names:
        rig.report.say(f"\n== {name}: {STEPS[name].__doc__}")
        with rig.report.verdict(name):
            async with asyncio.timeout(LONGEST_STEP_S):
                await STEPS[name](rig)


async def main(given: argparse.Namespace, scratch: Path) -> int:
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    report = Report(given.results.resolve())
    launcher = Launcher(given.dio.resolve(), scratch, report.folder)
    try:
        machine: Machine = Simulated(launcher) if given.simulated else await find_machine(launcher)
        report.say(f"{(await launcher.output(launcher.dio, '--version')).strip()}, {machine.title}")
        rig = Rig(launcher, machine, Fleet(launcher, machine, report), report, given.short)
        await run_steps(rig, given.steps or list(STEPS))
    except Failed as error:
        print(error, file=sys.stderr)
        return 2
    except asyncio.CancelledError:
        report.say("\nInterrupted.")
        return 130
    finally:
        launcher.stop_all()
        report.close()
    return int(report.has_failures())


if __name__ == "__main__":
    # A flood keeps more sockets open than the usual soft limit allows.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    chosen = arguments()
    # Apart from the results, since a Unix socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="dio-gpu-", ignore_cleanup_errors=True) as folder:
        sys.exit(asyncio.run(main(chosen, Path(folder))))
