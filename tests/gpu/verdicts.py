"""How each step ended, and what it measured: printed, and kept in the results' folder."""

import json
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

Row = Mapping[str, str | float | None]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


class Report:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._text = (folder / "report.txt").open("w", buffering=1)
        self._began = time.monotonic()
        self._verdicts: list[dict[str, str]] = []
        self._tables: dict[str, Sequence[Row]] = {}

    def say(self, line: str) -> None:
        print(line, file=self._text)
        print(line, flush=True)

    def table(self, name: str, rows: Sequence[Row]) -> None:
        self._tables[name] = rows
        lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        self.say("")
        for label, *cells in lines:
            self.say("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]))

    @contextmanager
    def verdict(self, name: str) -> Iterator[None]:
        """Judges a step, or a part that may fail or be skipped while its step goes on."""
        began, outcome, reason = time.monotonic(), "passed", ""
        try:
            yield
        except Skipped as error:
            outcome, reason = "SKIPPED", str(error)
        except Exception as error:  # noqa: BLE001 - the other steps still run
            outcome, reason = "FAILED", str(error) if isinstance(error, Failed) else repr(error)
            with (self.folder / "failures.txt").open("a") as failures:
                traceback.print_exc(file=failures)
        self._verdicts.append({"step": name, "outcome": outcome, "reason": reason})
        self.say(f"{outcome} {name}, in {time.monotonic() - began:.0f} s. {reason}".rstrip())

    def has_failures(self) -> bool:
        return any(verdict["outcome"] == "FAILED" for verdict in self._verdicts)

    def close(self) -> None:
        results = {"verdicts": self._verdicts, "tables": self._tables}
        (self.folder / "results.json").write_text(json.dumps(results, indent=1))
        if self._verdicts:
            self.say(f"\n== After {time.monotonic() - self._began:.0f} s")
            for verdict in self._verdicts:
                self.say("{outcome:9}{step:26}{reason}".format(**verdict).rstrip())
            self.say(f"The results are in {self.folder}")
        self._text.close()


def _cell(value: str | float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"
