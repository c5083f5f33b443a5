"""A server with made-up answers and traces. It imports nothing large, so that it starts fast."""

import gzip
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

OPTIONS = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
SWITCH = os.environ["TILEWRIGHT_MOCK"]
LAYER = {
    "0": [("nvjet_in", 0, 9), ("_causal_conv1d_fwd", 10, 30), ("chunk", 50, 50), ("norm", 100, 20)],
    "force": [("short_conv", 10, 10), ("kda_prepare", 20, 15), ("kda_scan", 25, 15), ("rms_norm", 40, 10)],
}[SWITCH] + [("nvjet_out", 150, 9), ("convert", 160, 9)]
"""The name, the start and the duration of each kernel."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({}, 200 if self.path == "/health" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/stop_profile":
            kernels = ((name, 1000 * n + start, us) for n in range(3) for name, start, us in LAYER)
            events = [{"cat": "kernel", "name": name, "ts": start, "dur": us} for name, start, us in kernels]
            (folder := Path(OPTIONS["--traces"])).mkdir()
            (folder / "rank0.json.gz").write_bytes(
                gzip.compress(json.dumps({"traceEvents": events}).encode())
            )
        error, count = 0.02 if OPTIONS.get("--wrong") == SWITCH else 0.01, body.get("max_tokens", 0)
        scores = {"tokens": [" t7"] * count, "top_logprobs": [{"t7": error, "token_id:9": -error}] * count}
        self.reply(
            {"choices": [{"logprobs": scores}], "usage": {"prompt_tokens_details": {"cached_tokens": 16}}}
        )

    def reply(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


if "--fail" in OPTIONS:
    sys.exit(OPTIONS["--fail"])
ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer((OPTIONS["--host"], int(OPTIONS["--port"])), Handler).serve_forever()
