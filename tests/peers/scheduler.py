"""Prints the settings of vllm-router's program scheduler for the engine that `dio bench` describes."""

import json
import os

# Its defaults, which are for engines that run in real time.
TIMES = {
    "metrics_interval_seconds": 1,
    "queue_timeout_seconds": 600,
    "force_resume_timeout_seconds": 300,
    "paused_retention_ttl_seconds": 1800,
    "shared_prefix_freshness_warmup_seconds": 100,
    "max_acting_ttl_seconds": 10,
}


def settings(engine: dict[str, float], speed: float) -> dict[str, object]:
    second = engine["slowdown"] / 1000
    steps_for_1k = 1000 / engine["batch_tokens"]
    return {
        "program_scheduling_enable_key": "auto",
        "global_queue": True,
        "token_capacity_per_dp_rank": max(engine["kv_tokens"], engine["host_tokens"]),
        "prefill_cost_model": {
            "intercept_seconds": second * engine["step_ms"],
            "linear_seconds_per_1k_tokens": second
            * (1000 * engine["prefill_ms"] + steps_for_1k * engine["step_ms"]),
            "quadratic_seconds_per_1k_tokens_squared": second * engine["attention_ms"] * 1e6 / 2,
            "decode_throughput_alpha": 0.15,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": second * engine["step_ms"],
            "batch_step_seconds_per_request": second * engine["decode_ms"],
            "context_step_seconds_per_token": second * engine["context_ms"],
        },
    } | {name: seconds / speed for name, seconds in TIMES.items()}


if __name__ == "__main__":
    print(json.dumps(settings(json.loads(os.environ["ENGINE"]), float(os.environ["SPEED"]))))
