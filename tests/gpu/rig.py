"""What every step is given."""

from dataclasses import dataclass

from children import Launcher
from machines import Machine
from replicas import Fleet
from verdicts import Report


@dataclass(frozen=True)
class Rig:
    launcher: Launcher
    machine: Machine
    fleet: Fleet
    report: Report

    def tokens(self, on_a_gpu: int) -> int:
        """A size that suits this machine. Steps are written in a GPU's sizes and times."""
        return max(1, round(on_a_gpu * self.machine.size))

    def seconds(self, on_a_gpu: float) -> float:
        return on_a_gpu * self.machine.pace
