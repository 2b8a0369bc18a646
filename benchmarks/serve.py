"""`vllm serve` with and without commkit, on the same requests.

    python benchmarks/serve.py MODEL -tp 8        # all but its own options go to `vllm serve`

The two servers take turns, so they need no more GPUs than one.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path


def ask(port: int, path: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    url, headers = f"http://127.0.0.1:{port}{path}", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=600) as reply:
        return reply.read().decode()


@contextlib.contextmanager
def serving(arguments: list[str], with_commkit: bool, log: Path, patience: float) -> Iterator[int]:
    """The port of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["vllm", "serve", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"COMMKIT_VLLM": str(int(with_commkit)), "VLLM_NO_USAGE_STATS": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + patience
        while True:
            with contextlib.suppress(OSError):
                ask(port, "/health")
                break
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the server did not start; see {log}")
            time.sleep(1)
        yield port
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def step_ms(port: int, batch: int, tokens: int, seed: int) -> float:
    """The engine's own mean time between two tokens of a request."""

    def totals() -> list[float]:
        metrics = ask(port, "/metrics")
        patterns = (rf"inter_token_latency_seconds_{part}\S* (\S+)" for part in ("sum", "count"))
        return [sum(map(float, re.findall(pattern, metrics))) for pattern in patterns]

    draw, before = random.Random(seed), totals()
    prompts = [[draw.randrange(100, 1000) for _ in range(16)] for _ in range(batch)]
    body = {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    ask(port, "/v1/completions", body)
    seconds, count = (after - earlier for after, earlier in zip(totals(), before, strict=True))
    return 1000 * seconds / count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--decode", type=int, default=128, help="tokens of each request")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--patience", type=float, default=1800, help="seconds for a start")
    args, arguments = parser.parse_known_args()
    times: dict[int, list[list[float]]] = {batch: [] for batch in args.batches}
    for name in ("vllm", "commkit"):
        start, log = time.monotonic(), Path(f"serve-{name}.log")
        with serving(arguments, name == "commkit", log, args.patience) as port:
            print(f"{name}: ready after {time.monotonic() - start:.0f} s", flush=True)
            for batch, both in times.items():
                runs = [step_ms(port, batch, args.decode, seed) for seed in range(args.repeats + 1)]
                both.append(runs[1:])  # the first warms up
    print("| Batch | vLLM, ms a step | with commkit | Speed-up |\n| --: | --: | --: | --: |")
    for batch, both in times.items():
        theirs, ours = map(statistics.median, both)
        shown = (f"{statistics.median(ms):.2f} ({min(ms):.2f} to {max(ms):.2f})" for ms in both)
        print(f"| {batch} | {' | '.join(shown)} | {theirs / ours:.3f} |")


if __name__ == "__main__":
    main()
