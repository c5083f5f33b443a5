"""Real servers on loopback, stock and with the plugin, against a float32 reference: `make test-live`."""

import contextlib
import importlib.util
import re
import subprocess

import pytest
import torch

from tilewright.bench.server import ERROR_MARGIN, traffic
from tilewright.bench.server.models import MODELS
from tilewright.bench.server.process import HOSTS, start

pytestmark = [pytest.mark.live, pytest.mark.gpu]

FIRST_REQUEST_SECONDS = 0.3
GROWTH_BYTES = 64 << 20
"""What an allocator may still add, on the GPU or in the processes, once it has seen 2,000 requests."""


@pytest.fixture(
    scope="module",
    params=[f"{x.name} {name}" for x in HOSTS.values() for name in MODELS if name not in x.lacks],
)
def pair(request):
    return request.param.split()


@pytest.fixture(scope="module")
def host(pair):
    if not importlib.util.find_spec(pair[0]):
        pytest.skip(f"needs {pair[0]}")
    return HOSTS[pair[0]]


@pytest.fixture(scope="module")
def model(host, pair, tmp_path_factory):
    model = MODELS[pair[1]](torch.device("cuda"))
    model.folder = tmp_path_factory.mktemp(pair[1])
    model.save(model.folder)
    return model


@contextlib.contextmanager
def running(host, model, arguments=()):
    """The stock server, and one with the plugin."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(start(host, model.folder, x, arguments)) for x in ("0", "force")]
        for server in servers:
            server.wait_until_up()
        yield servers


def assert_as_near_as_stock(model, servers, pattern):
    stock, ours = (traffic.mean_error(model, pattern(server)) for server in servers)
    assert stock < 0.1, "the reference is not the host's model"
    assert ours <= ERROR_MARGIN * stock


def assert_served_by_tilewright(server):
    assert "prefill runs on Tilewright" in server.log()
    assert not re.findall(".*(?:is set, but the stock|warm-up failed|compiled after warm-up).*", server.log())


def memory_in_use(server):
    """The bytes in use on the whole GPU, and in the server's processes."""
    free, total = torch.cuda.mem_get_info()
    kibibytes = subprocess.check_output(["ps", "-o", "rss=", "--sid", str(server.process.pid)]).split()
    return total - free, sum(map(int, kibibytes)) << 10


@pytest.fixture(scope="class")
def started(host, model):
    with running(host, model) as servers:
        yield servers, [traffic.first_requests(server) for server in servers]


class TestWithoutSpeculation:
    def test_the_first_request_and_the_first_checkpoint_do_not_stall(self, started):
        _, (_, ours) = started
        assert max(ours) <= FIRST_REQUEST_SECONDS

    @pytest.mark.parametrize("pattern", traffic.PATTERNS)
    def test_log_probabilities_are_as_near_the_reference_as_stocks(self, model, started, pattern):
        servers, _ = started
        assert_as_near_as_stock(model, servers, traffic.PATTERNS[pattern])
        assert_served_by_tilewright(servers[1])

    def test_ten_thousand_requests_are_answered_in_the_same_memory(self, started):
        (_, server), _ = started
        answers = traffic.flood(server, 2_000, seed=0)
        before = memory_in_use(server)
        answers += traffic.flood(server, 8_000, seed=1)
        growth = [now - then for now, then in zip(memory_in_use(server), before, strict=True)]
        assert all(torch.tensor([*top.values()]).isfinite().all() for x in answers for top in x.top)
        assert max(growth) <= GROWTH_BYTES
        assert_served_by_tilewright(server)


def test_with_speculation_log_probabilities_are_as_near_the_reference_as_stocks(host, model):
    with running(host, model, host.speculation.split()) as servers:
        assert_as_near_as_stock(model, servers, traffic.mixed)
        assert_served_by_tilewright(servers[1])
        if host.name == "vllm":
            assert re.search(rb"spec_decode_num_draft_tokens_total\S* [1-9]", servers[1].request("/metrics"))
