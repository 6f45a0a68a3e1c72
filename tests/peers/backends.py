"""The backends behind the proxies. Each function gives their URLs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from chats import MODEL, PATH, USAGE, chat, stream_events, whole_reply
from processes import Limits, free_port, nginx, running

# Debian's nginx-light brings it.
ECHO_MODULE = "/usr/lib/nginx/modules/ngx_http_echo_module.so"


def streaming(writes: list[str]) -> str:
    events = "".join(f"echo -n '{text}'; echo_flush;" for text in writes)
    return f"default_type text/event-stream; echo_read_request_body; {events}"


def vllm_metrics(kv_tokens: int) -> str:
    idle = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    cache = f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{kv_tokens // 16}"}} 1\n'
    return "".join(f"vllm:{name} 0\n" for name in idle) + cache


@contextmanager
def fixed_reply(
    count: int,
    streams: bool = False,
    own_streams: dict[str, list[str]] | None = None,
    prompt_tokens: int = USAGE["prompt_tokens"],
    kv_tokens: int = 0,
) -> Iterator[list[str]]:
    """One nginx on `count` ports. It reads the body, and answers at once.

    Beside chat completions it has only the paths of `own_streams`, each with what it writes.
    With `kv_tokens` it has metrics too, as an idle vLLM with a cache of that size.
    """
    ports = [free_port() for _ in range(count)]
    if streams:
        reply, inner = streaming([f"data: {data}\n\n" for data in stream_events()]), ""
    else:
        # `return` answers before the body is read, so a proxy_pass to it does the reading.
        reply = """
            proxy_pass http://inner; proxy_pass_request_body off; proxy_buffering on;
            proxy_set_header Connection ""; proxy_set_header Content-Length "";"""
        address = f"127.0.0.1:{free_port()}"
        inner = f"""
            upstream inner {{ server {address}; keepalive 64; keepalive_requests 1000000; }}
            server {{ listen {address}; return 200 '{whole_reply(prompt_tokens)}'; }}"""
    routes = {PATH: reply} | {path: streaming(it) for path, it in (own_streams or {}).items()}
    if kv_tokens:
        routes["/metrics"] = f"default_type text/plain; return 200 '{vllm_metrics(kv_tokens)}';"
    models = {"object": "list", "data": [{"id": MODEL, "object": "model"}]}
    http = f"""
        default_type application/json;
        {inner}
        server {{
            {"".join(f"listen 127.0.0.1:{port};" for port in ports)}
            location / {{ return 404; }}
            location = /health {{ return 200; }}
            location = /v1/models {{ return 200 '{json.dumps(models)}'; }}
            {"".join(f"location = {path} {{ {answer} }}" for path, answer in routes.items())}
        }}"""
    with nginx(http, ports[0], Limits(), chat(100), f"load_module {ECHO_MODULE};" * streams):
        yield [f"http://127.0.0.1:{port}" for port in ports]


@contextmanager
def paced(binary: str, token_ms: int, model: str = MODEL) -> Iterator[list[str]]:
    """`dio mock`, with a token every `token_ms` at any load."""
    port = free_port()
    flags = f"mock --port {port} --step-ms {token_ms} --prefill-ms 0 --decode-ms 0 --context-ms 0"
    room = f"--max-seqs 10000 --kv-tokens 100000000 --batch-tokens 10000000 --model {model}"
    command = [binary, *flags.split(), *room.split()]
    with running(command, port, Limits(), chat(100, model=model, max_tokens=1)):
        yield [f"http://127.0.0.1:{port}"]
