"""The requests that a server is sent, and how far its answers are from the reference."""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from tilewright.bench.server.models import VOCABULARY, RandomModel
from tilewright.bench.server.process import Answer, Server, ServerError

NEW_TOKENS = 32
LONG = 5000
"""A prompt that passes a block of the prefix cache, and so has a checkpoint."""
CONCURRENCY = 32


def prompt(length: int, seed: object) -> list[int]:
    """Prompts with one seed begin alike."""
    return random.Random(str(seed)).choices(range(VOCABULARY), k=length)


def first_requests(server: Server) -> list[float]:
    """The seconds that a new server takes for its first prompt, and then for its first with a checkpoint.

    They ask for no log-probabilities, for which vLLM would compile a kernel of its own.
    """
    seconds = []
    for length in (10, LONG):
        started = time.perf_counter()
        server.generate(prompt(length, f"first {length}"), 1)
        seconds.append(time.perf_counter() - started)
    return seconds


def alone(server: Server) -> list[Answer]:
    lengths = (1, 2, 15, 16, 17, 63, 64, 65, 129, 700, 1500, LONG)
    return [server.complete(prompt(n, f"alone {n}"), NEW_TOKENS) for n in lengths]


def mixed(server: Server) -> list[Answer]:
    """More requests than fit in a batch, so that prompts arrive, and are cut, while others decode."""
    lengths = (40, 90, LONG, 17, 129, 700, 1500, 3, 4000, 64, *range(5, 400, 10))
    return _side_by_side(
        server, [(prompt(n, f"mixed {n}"), NEW_TOKENS // 2 + n % NEW_TOKENS) for n in lengths]
    )


def cached(server: Server) -> list[Answer]:
    """The answers that resumed from a cached state. A lost state shows most if the prompt ends soon."""
    lengths = [LONG - 20 * n for n in range(8)] + [4096 + 9, 4096 + 30, 2048 + 20, 2048 + 7]
    answers = [server.complete(prompt(n, "shared"), NEW_TOKENS) for n in lengths * 2]
    if not (hits := [answer for answer in answers if answer.cached]):
        raise ServerError("no request hit the prefix cache")
    return hits


PATTERNS: dict[str, Callable[[Server], list[Answer]]] = {"alone": alone, "mixed": mixed, "cached": cached}


def flood(server: Server, requests: int, seed: int) -> list[Answer]:
    """Prompts of any length up to `LONG`, most of them short. Half of them share a prefix with others."""
    rng = random.Random(seed)
    texts = [rng.randrange(8) if n % 2 else (seed, n) for n in range(requests)]
    return _side_by_side(server, [(prompt(round(LONG ** rng.random()), x), rng.randint(1, 8)) for x in texts])


def mean_error(model: RandomModel, answers: Iterable[Answer]) -> float:
    """The mean distance of the answers' log-probabilities from the reference's, given the same tokens."""
    distances = []
    for answer in answers:
        truth = model.log_probabilities(answer.prompt + answer.tokens[:-1])[len(answer.prompt) - 1 :].cpu()
        for row, top in zip(truth, answer.top, strict=True):
            distances += [abs(x - y) for x, y in zip(top.values(), row[list(top)].tolist(), strict=True)]
    return statistics.fmean(distances)


def _side_by_side(server: Server, requests: list[tuple[list[int], int]]) -> list[Answer]:
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        return list(pool.map(lambda request: server.complete(*request), requests))
