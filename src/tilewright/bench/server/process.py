"""Starts a host's server on loopback, and talks to it."""

import contextlib
import gzip
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

LOOPBACK = "127.0.0.1"
START_SECONDS, REPLY_SECONDS = 900, 300
TOP_TOKENS = 10
PRIVATE = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "SGLANG_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
"""The environment that keeps a server off the network."""


class Host(NamedTuple):
    """A server's command line, as arguments of Python. It may name `{model}` and `{traces}`."""

    name: str
    command: str
    with_plugin: str = ""
    speculation: str = ""
    lacks: tuple[str, ...] = ()
    """The random models that it cannot load."""


HOSTS = {
    host.name: host
    for host in (
        Host(
            name="vllm",
            # Several servers share the GPU, and vLLM's memory profiling would see the others.
            command="-m vllm.entrypoints.cli.main serve {model} --served-model-name tiny "
            "--max-model-len 16384 --max-num-seqs 32 --max-num-batched-tokens 8192 --enable-prefix-caching "
            "--enable-prompt-tokens-details --gpu-memory-utilization 0.08 --kv-cache-memory-bytes 2G "
            "--profiler-config.profiler=torch --profiler-config.torch_profiler_dir={traces} "
            "--profiler-config.torch_profiler_with_stack=false",
            speculation="--speculative-config.method=ngram --speculative-config.num_speculative_tokens=3 "
            "--speculative-config.prompt_lookup_min=1 --speculative-config.prompt_lookup_max=3",
        ),
        Host(
            name="sglang",
            command="-m sglang.launch_server --model-path {model} --served-model-name tiny "
            "--context-length 16384 --max-running-requests 32 --chunked-prefill-size 8192 "
            "--enable-cache-report --mem-fraction-static 0.5 --max-total-tokens 262144 "
            "--max-mamba-cache-size 256",
            with_plugin="--linear-attn-prefill-backend triton",
            speculation="--speculative-algorithm NGRAM --speculative-num-draft-tokens 4",
            lacks=("kimi-k3",),  # its Kimi-Linear class has no full-rank gate
        ),
    )
}


class ServerError(Exception):
    """A server stopped, hung or refused a request. The message ends with the end of its log."""


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    top: list[dict[int, float]]
    """For each new token, the log-probabilities of the likeliest ones."""
    cached: int
    """The prompt's tokens that the prefix cache served."""


@dataclass(frozen=True, kw_only=True)
class Server:
    process: "subprocess.Popen[bytes]"
    port: int
    folder: Path
    """Holds its log, its traces and its Triton cache."""

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ServerError):
                self.request("/health")
                return
            time.sleep(0.25)
        raise self._error("the server did not start")

    def request(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, REPLY_SECONDS)) as connection:
            try:
                connection.request(method, path, data, {"Content-Type": "application/json"})
                reply = connection.getresponse()
                content = reply.read()
            except (OSError, http.client.HTTPException) as error:
                raise self._error(f"{path} got no reply: {error!r}") from error
        if reply.status != 200:
            raise self._error(f"{path} got status {reply.status}: {content[:300]!r}")
        return content

    def generate(self, prompt: list[int], new_tokens: int, **options: Any) -> Any:
        """Decodes greedily, and returns the server's reply."""
        body = {
            "model": "tiny",
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        return json.loads(self.request("/v1/completions", body | options))

    def complete(self, prompt: list[int], new_tokens: int) -> Answer:
        """Generates with log-probabilities. The tokenizer spells each token with its number."""
        reply = self.generate(prompt, new_tokens, logprobs=TOP_TOKENS)
        scores = reply["choices"][0]["logprobs"]
        return Answer(
            prompt=prompt,
            tokens=[*map(_number, scores["tokens"])],
            top=[{_number(token): x for token, x in top.items()} for top in scores["top_logprobs"]],
            cached=(reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        )

    def trace(self, prompt: list[int]) -> list[dict[str, Any]]:
        """The profiler's events for the prefill of one prompt."""
        traces = self.folder / "traces"
        self.request("/start_profile", {"output_dir": str(traces), "with_stack": False})  # SGLang reads these
        self.complete(prompt, 1)
        self.request("/stop_profile", {})
        events = (
            json.loads(gzip.decompress(x.read_bytes()))["traceEvents"] for x in traces.rglob("*.json.gz")
        )
        return [event for part in events for event in part]

    def _error(self, what: str) -> ServerError:
        return ServerError("\n".join([f"{what}. Its log ends with:", *self.log().splitlines()[-30:]]))


@contextlib.contextmanager
def start(host: Host, model: Path, switch: str, arguments: Sequence[str] = ()) -> Iterator[Server]:
    """Starts a server with an empty Triton cache and this setting of the plugin. It does not wait for it."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name, open(f"{name}/log", "wb") as log:
        words = f"{host.command} {host.with_plugin * (switch != '0')} --host {LOOPBACK} --port {port}".split()
        command = [
            sys.executable,
            *(x.format(model=model, traces=f"{name}/traces") for x in words),
            *arguments,
        ]
        own = {f"TILEWRIGHT_{host.name.upper()}": switch, "TRITON_CACHE_DIR": f"{name}/triton"}
        environment = os.environ | PRIVATE | own | {"PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            yield Server(process=process, port=port, folder=Path(name))
        finally:
            with contextlib.suppress(ProcessLookupError):  # the server and all its workers have ended
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _number(token: str) -> int:
    return int(re.sub(r"\D", "", token))
