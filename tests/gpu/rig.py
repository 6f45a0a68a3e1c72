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
    is_short: bool

    def tokens(self, on_a_gpu: int) -> int:
        """A size that suits this machine. Steps are written in a GPU's sizes and times."""
        return max(1, round(on_a_gpu * self.machine.size))

    def seconds(self, on_a_gpu: float) -> float:
        return on_a_gpu * self.machine.pace

    def duration(self, on_a_gpu: float) -> float:
        """For how many seconds a load is kept up."""
        return self.seconds(on_a_gpu) * (0.6 if self.is_short else 1)
