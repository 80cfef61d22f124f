"""Which ready replica gets a request."""

from collections import OrderedDict

from samebits.cluster.requests.handle import RequestHandle
from samebits.cluster.routing.replica import Replica

# Longer than a chat template's opening, which every prompt shares.
_STRETCH = 64
# An open answer counts as much as this many prompt tokens that must be computed.
_TOKENS_PER_ANSWER = 256


def least_loaded(replicas: list[Replica]) -> Replica:
    return min(replicas, key=lambda replica: (replica.load, replica.requests_served))


class Affinity:
    """A guess at each replica's prefix cache, from the prompts sent to it. A wrong guess only costs time."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._sent: dict[int, OrderedDict[int, None]] = {}  # by DP rank: prefixes' hashes, the oldest first

    def choose(self, replicas: list[Replica], handle: RequestHandle) -> Replica:
        """A prompt goes where it has been before, unless that leaves another replica idle."""
        prefixes, prompts = _hashes(handle)
        having = [each for each in replicas if prompts <= self._sent.get(each.rank, {}).keys()]
        if having:
            idle = [each for each in replicas if not each.load]
            replicas = idle if idle and all(each.load for each in having) else having

        def cost(replica: Replica) -> tuple[int, int]:
            cached = len(prefixes.keys() & self._sent.setdefault(replica.rank, OrderedDict()).keys())
            return replica.load * _TOKENS_PER_ANSWER - cached * _STRETCH, replica.requests_served

        chosen = min(replicas, key=cost)
        sent = self._sent[chosen.rank]
        for prefix in [*prompts, *reversed(prefixes)]:  # like the cache, forget a prompt from its end
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) * _STRETCH > chosen.cache_blocks * self._block_size:
            sent.popitem(last=False)
        return chosen

    def forget(self, rank: int) -> None:
        self._sent.pop(rank, None)


def _hashes(handle: RequestHandle) -> tuple[dict[int, None], set[int]]:
    """Of the prompts' prefixes, and of the whole prompts."""
    prefixes: dict[int, None] = {}
    prompts = set()
    # A prompt's choices share one list.
    for request in {id(answer.request.prompt): answer.request for answer in handle.answers}.values():
        prefix = hash(request.cache_salt)
        for end in range(_STRETCH, len(request.prompt) + 1, _STRETCH):
            prefix = hash((prefix, *request.prompt[end - _STRETCH : end]))
            prefixes[prefix] = None
        rest = request.prompt[len(request.prompt) // _STRETCH * _STRETCH :]
        prompts.add(hash((prefix, *rest)) if rest else prefix)
    return prefixes, prompts
