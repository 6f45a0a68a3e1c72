"""The same probes go to the engine and to the simulated one that dio's benchmarks rest on."""

from dataclasses import asdict

import probes
from asking import MODEL
from loopback import is_healthy
from machines import PROFILE, Layout
from rig import Rig
from shapes import LLAMA_8B, prose
from verdicts import Row

CACHED, NEW = (10_000, 50_000, 100_000), (100, 1400, 8000)
BATCHES_AND_CONTEXTS = ((1, 100), (32, 100), (128, 100), (4, 30_000), (12, 30_000))
WORDS = 200


async def run(rig: Rig) -> None:
    """The engine's speed, beside the simulated profile's."""
    [engine] = await rig.fleet.get(Layout.ONE)
    if engine.plan.shape != LLAMA_8B:
        rig.report.say(f"The profile is for {LLAMA_8B.name}, so the two will differ.")
    port = rig.launcher.port()
    command = [rig.launcher.dio, "mock", "--port", port, "--model", MODEL]
    mock = rig.launcher.start("timings-mock", command + rig.machine.mock_flags())
    try:
        await mock.until("it was healthy", lambda: is_healthy(port), within=30)
        real = await measure(rig, engine.port, engine.plan.context, engine.kv_tokens)
        simulated = await measure(rig, port, engine.plan.context, engine.kv_tokens)
    finally:
        mock.stop()
    rows: list[Row] = [
        {
            "milliseconds": probe,
            "engine": ms,
            PROFILE: simulated[probe],
            # The fit gives next to nothing for a cost that is lost in the noise.
            "ratio": ms / simulated[probe] if min(ms, simulated[probe]) > 1e-12 else None,
        }
        for probe, ms in real.items()
    ]
    rig.report.table("timings", rows)


async def measure(rig: Rig, port: int, longest: int, kv_tokens: int) -> dict[str, float]:
    """Leaves out the probes that the engine has no room for."""
    times, words = await first_tokens(rig, port, 0), rig.tokens(WORDS)
    for cached in map(rig.tokens, CACHED):
        if cached + rig.tokens(max(NEW)) < 0.9 * longest:
            times |= await first_tokens(rig, port, cached)
    for batch, on_a_gpu in BATCHES_AND_CONTEXTS:
        context = rig.tokens(on_a_gpu)
        if batch * (context + words) < 0.9 * kv_tokens:
            probe = f"a token, for {batch} at once with {context:,} each"
            times[probe] = await probes.token_ms(port, batch, context, words)
    costs = await probes.fit(port, rig.tokens(32_000), words)
    return times | {f"fitted {name}": ms for name, ms in asdict(costs).items()}


async def first_tokens(rig: Rig, port: int, cached: int) -> dict[str, float]:
    times, text = {}, prose(cached)
    if cached:
        times[f"first token, {cached:,} new"] = await probes.first_token_ms(port, 0, text)
    for new in map(rig.tokens, NEW):
        probe = f"first token, {new:,} new" + (f" after {cached:,} cached" if cached else "")
        times[probe] = min([await probes.first_token_ms(port, new, text) for _ in range(2)])
    return times
