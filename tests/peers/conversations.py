"""What a large fleet with many long conversations costs, against a small one with none."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack

import backends
from chats import chat
from cpu import CONNECTIONS, load, microseconds_each, run_wrk
from processes import Server, free_port
from proxies import Setup
from table import Row

CONVERSATIONS, BACKENDS = 15_000, 40
# The gateway follows a conversation from 8,192 tokens on.
BODY_BYTES, PROMPT_TOKENS = 44_000, 10_000
# Each engine has room for all of its conversations, so that none is held.
KV_TOKENS = 8_000_000
TURN = [
    {"role": "assistant", "content": "That is done, and the tests pass. " * 3},
    {"role": "user", "content": "Now go on with the next step of the plan. " * 3},
]


class Crowd:
    """The conversations take turns, and each has two more messages every time."""

    def __init__(self, body: str) -> None:
        self.head, rest = body.split("MARK")
        self.history, self.tail = rest.rsplit("]", 1)
        self.sent = 0

    def load(self, server: Server, seconds: int) -> int:
        script = f"""
            local head, history = [==[{self.head}]==], [==[{self.history}]==]
            local turn, tail = [==[, {json.dumps(TURN)[1:-1]}]==], [==[]{self.tail}]==]
            local headers, sent = {{["Content-Type"] = "application/json"}}, {self.sent}
            function request()
                sent = sent + 1
                local turns = string.rep(turn, math.floor(sent / {CONVERSATIONS}))
                local body = head .. sent % {CONVERSATIONS} .. history .. turns .. tail
                return wrk.format("POST", nil, headers, body)
            end"""
        answered = run_wrk(server, script, CONNECTIONS, seconds)
        self.sent += answered + CONNECTIONS
        return answered


def cost(setup: Setup) -> Iterator[Row]:
    body, admin = chat(BODY_BYTES), free_port()
    crowd = Crowd(body)
    with ExitStack() as stack:

        def gateway(count: int, kv_tokens: int, admin_port: int) -> Server:
            fleet = backends.fixed_reply(count, prompt_tokens=PROMPT_TOKENS, kv_tokens=kv_tokens)
            urls = [f"{url};engine=vllm" for url in stack.enter_context(fleet)]
            return stack.enter_context(setup.start("dio", urls, admin_port=admin_port))

        small, large = gateway(4, 0, 0), gateway(BACKENDS, KV_TOKENS, admin)

        def work(server: Server) -> int:
            if server is large:
                return crowd.load(server, setup.seconds)
            return load(server, body, CONNECTIONS, setup.seconds)

        work(small)
        while crowd.sent < 2 * CONVERSATIONS:
            work(large)
        servers = {
            "4 backends and no conversations": small,
            f"{BACKENDS} backends and {CONVERSATIONS:,} long conversations": large,
        }
        figures = microseconds_each(servers, setup.rounds, work)
        page = Server(large.pid, admin).fetch("/metrics")
    for name, each in figures.items():
        yield Row(f"CPU a request of {BODY_BYTES // 1000} KB, {name}, µs", {"dio": each})
    ratios = [many / none for none, many in zip(*figures.values(), strict=True)]
    yield Row("The second over the first, round by round", {"dio": ratios}, decimals=2)
    used = sum(map(float, re.findall(r"^dio_resident_tokens\{.*\} (\S+)$", page, re.MULTILINE)))
    label = "KV memory that the second knows to be in use at the end, in prompts"
    yield Row(label, {"dio": [used / PROMPT_TOKENS]}, decimals=0)
