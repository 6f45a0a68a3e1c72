"""Claude Code and Codex, each in a home of its own, and the calls with which each does the task.

The task is to read a word from word.txt, write it to copy.txt, and put it in capitals in loud.txt.
"""

import json
import os
import re
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from forcing import Call
from servers import CACHE

BIN = CACHE / "agents/node_modules/.bin"
SHOUT = "tr a-z A-Z < copy.txt > loud.txt"
ANSWER = "Both files are written."


class Agent(ABC):
    # Matches the name of the model that it asks for by default.
    alias: str

    def __init__(self, folder: Path, gateway_url: str) -> None:
        self.work, self.home = folder / "work", folder / "home"
        self.work.mkdir()
        self.home.mkdir()
        self.url = gateway_url

    @abstractmethod
    def do(self, task: str) -> str:
        """Runs a new session to its end, and returns its answer."""

    @abstractmethod
    def calls(self, word: str) -> list[Call]: ...

    def choose(self, prompt: str) -> Call | str:
        """Like a model, it knows only the tools and the results that reached the prompt."""
        word = re.search(r"word-[a-z]+-word", prompt)
        calls, made = self.calls(word[0] if word else ""), prompt.count("</tool_response>")
        if made >= len(calls):
            return ANSWER
        call = calls[made]
        # The gateway may put a namespace before the name.
        offered = re.search(rf'"function": {{"name": "((\w+__)?{call.name})"', prompt)
        return Call(offered[1], call.arguments) if offered else f"There is no tool {call.name}."

    def run(self, command: list[str | Path], env: dict[str, str]) -> str:
        done = subprocess.run(
            command,
            cwd=self.work,
            env={"PATH": os.environ["PATH"], "HOME": str(self.home), **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=3600,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}\n{done.stderr[-2000:]}")
        return done.stdout.strip()


class ClaudeCode(Agent):
    alias = "claude-*"

    def do(self, task: str) -> str:
        env = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            # Telemetry, error reports and update checks.
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        return self.run([BIN / "claude", "-p", task, "--allowedTools", "Read,Write,Bash"], env)

    def calls(self, word: str) -> list[Call]:
        return [
            Call("Read", {"file_path": str(self.work / "word.txt")}),
            Call("Write", {"file_path": str(self.work / "copy.txt"), "content": f"{word}\n"}),
            Call("Bash", {"command": SHOUT}),
        ]


class Codex(Agent):
    alias = "gpt-*"

    def do(self, task: str) -> str:
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(f"""
            model_provider = "dio"
            model_providers.dio = {{ name = "dio", base_url = "{self.url}/v1", env_key = "DIO_KEY" }}
            approval_policy = "never"
            analytics.enabled = false
            check_for_update_on_startup = false
            # Else it fetches the list of them.
            features.plugins = false
        """)
        flags = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
        return self.run([BIN / "codex", "exec", *flags, task], {"DIO_KEY": "none"})

    def calls(self, word: str) -> list[Call]:
        """Its default model works through `exec`, a custom tool in a namespace that runs scripts."""

        def script(tool: str, argument: object) -> Call:
            return Call("exec", {"input": f"text(await tools.{tool}({json.dumps(argument)}))"})

        patch = f"*** Begin Patch\n*** Add File: copy.txt\n+{word}\n*** End Patch\n"
        return [
            script("exec_command", {"cmd": "cat word.txt"}),
            script("apply_patch", patch),
            script("exec_command", {"cmd": SHOUT}),
        ]
