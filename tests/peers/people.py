"""What signed tokens cost among many people, and how long a month's report takes."""

import http.client
import json
import os
import random
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import backends
from chats import PATH, chat
from cpu import CONNECTIONS, microseconds_each, run_wrk
from processes import Failed, Server, free_port
from proxies import Setup
from table import Row

PEOPLE = int(os.environ.get("PEOPLE", "10000"))
TEAMS, MODELS, DAYS = 100, 2, 250
CLAIMS = {"iss": "https://sso.example.com", "aud": "dio", "groups": ["staff"]}
LIMITS = {"requests_per_minute": 10**9, "tokens_per_minute": 10**12, "max_concurrent": 1000}
QUOTA = {"quota": {"tokens": 10**12, "per": "month"}}
SIGNER = """
    const crypto = require("node:crypto"), fs = require("node:fs");
    const [count, claims] = process.argv.slice(1).map((text) => JSON.parse(text));
    const { publicKey, privateKey } = crypto.generateKeyPairSync("rsa", { modulusLength: 2048 });
    const keys = [{ ...publicKey.export({ format: "jwk" }), kid: "1" }];
    fs.writeFileSync("keys.json", JSON.stringify({ keys }));
    const part = (value) => Buffer.from(JSON.stringify(value)).toString("base64url");
    const token = (_, number) => {
        const text = `${part({ alg: "RS256", kid: "1" })}.${part({ ...claims, sub: `p${number}` })}`;
        return `${text}.${crypto.sign("sha256", Buffer.from(text), privateKey).toString("base64url")}`;
    };
    fs.writeFileSync("tokens", Array.from({ length: count }, token).join("\\n"));"""


def each_once(server: Server, body: str, credentials: Path) -> int:
    lines = credentials.read_text().split()
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        for number, line in enumerate(lines):
            headers = {"authorization": f"Bearer {line}"}
            connection.request("POST", PATH, body.replace("MARK", str(number)), headers)
            reply = connection.getresponse()
            if (text := reply.read()) and reply.status != 200:
                raise Failed(f"a request failed: {text!r}")
    return len(lines)


def in_turns(server: Server, body: str, credentials: Path, seconds: int) -> int:
    head, tail = body.split("MARK")
    script = f"""
        local head, tail, number = [==[{head}]==], [==[{tail}]==], {random.randrange(10**12)}
        local headers, all = {{["Content-Type"] = "application/json"}}, {{}}
        for line in io.lines("{credentials}") do all[#all + 1] = "Bearer " .. line end
        function request()
            number = number + 1
            headers["Authorization"] = all[number % #all + 1]
            return wrk.format("POST", nil, headers, head .. number .. tail)
        end"""
    return run_wrk(server, script, CONNECTIONS, seconds)


def tokens(setup: Setup) -> Iterator[Row]:
    body, many = chat(1000), f"tokens of {PEOPLE:,} people"
    variants: dict[str, dict[str, object]] = {
        "a key": {},
        many: {},
        f"{many}, each with limits": {"each_user": LIMITS},
        f"{many}, each with limits and a quota": {"each_user": LIMITS | QUOTA},
    }
    with backends.fixed_reply(4) as urls, ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        claims = json.dumps(CLAIMS | {"exp": int(time.time()) + 86400})
        subprocess.run(["node", "-e", SIGNER, str(PEOPLE), claims], cwd=folder, check=True)
        (folder / "key").write_text("key-0\n" * PEOPLE)
        jwt = {"issuer": CLAIMS["iss"], "audience": "dio", "keys": str(folder / "keys.json")}
        servers, admins, credentials = {}, {}, {}
        for number, (name, fields) in enumerate(variants.items()):
            client = {"name": "staff", "keys": ["key-0"], "groups": ["staff"], **fields}
            config, admins[name] = folder / f"{number}.yaml", free_port()
            config.write_text(json.dumps({"security": {"jwt": jwt}, "clients": [client]}))
            flags = ["-c", str(config), "--state-file", "state"]
            server = stack.enter_context(setup.start("dio", urls, *flags, admin_port=admins[name]))
            servers[name], credentials[server.pid] = (
                server,
                folder / ("tokens" if number else "key"),
            )

        first = microseconds_each(servers, 1, lambda it: each_once(it, body, credentials[it.pid]))
        later = microseconds_each(
            servers, setup.rounds, lambda it: in_turns(it, body, credentials[it.pid], setup.seconds)
        )
        for name, figures in later.items():
            yield Row(f"CPU a request of 1 KB, {name}, µs", {"dio": figures})
        for name, figures in first.items():
            yield Row(f"CPU a first request, one at a time, {name}, µs", {"dio": figures})
        for name, server in servers.items():
            lines = Server(server.pid, admins[name]).fetch("/metrics").splitlines()
            series = sum(line[:1] not in "#" for line in lines)
            yield Row(f"Series in /metrics, {name}", {"dio": [series]}, decimals=0)


def fill(database: Path, days: list[str]) -> None:
    """A row for each day, person and model. The database's own triggers make the sums."""
    places = sorted(
        (f"team-{person % TEAMS}", f"p{person}", f"model-{model}")
        for person in range(PEOPLE)
        for model in range(MODELS)
    )
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript("PRAGMA synchronous = off; PRAGMA cache_size = -200000;")
        connection.execute("CREATE TEMP TABLE places (client, user, model)")
        connection.executemany("INSERT INTO places VALUES (?, ?, ?)", places)
        for day in days:
            connection.execute(
                """INSERT INTO usage (day, client, user, model, run, requests, prompt_tokens,
                    cached_tokens, output_tokens, cost_nanos)
                SELECT ?, *, 1, 10, 20000, 15000, 3000, 4000000 FROM places""",
                [day],
            )
            connection.execute("INSERT INTO sheets VALUES (?, 1, 1)", [day])
            connection.commit()


def report(setup: Setup) -> Iterator[Row]:
    last = datetime.now(UTC).date().replace(day=1) - timedelta(1)
    days = [str(last - timedelta(back)) for back in reversed(range(DAYS))]
    with backends.fixed_reply(1) as urls, tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "dio.yaml")
        config.write_text(json.dumps({"clients": [{"name": "staff", "keys": ["key-0"]}]}))
        flags = ["-c", str(config), "--state-file", f"{scratch}/state"]
        with setup.start("dio", urls, *flags) as server:
            server.signal(signal.SIGTERM)
        fill(Path(scratch, "state.db"), days)
        with setup.start("dio", urls, *flags) as server:
            command = [setup.binary, "usage", "--json", "--month", days[-1][:7]]
            command += ["--runtime-dir", os.readlink(f"/proc/{server.pid}/cwd")]
            for by in ["client", "model", "user", "client,user,model"]:
                times = []
                for _ in range(setup.rounds):
                    began = time.monotonic()
                    output = subprocess.check_output([*command, "--by", by])
                    times.append((time.monotonic() - began) * 1e3)
                if (
                    sum(it["requests"] for it in json.loads(output))
                    != 10 * PEOPLE * MODELS * last.day
                ):
                    raise Failed(f"the report by {by} does not add up")
                label = f"A month's usage by {by}, among {PEOPLE * MODELS * DAYS:,} rows, ms"
                yield Row(label, {"dio": times})
