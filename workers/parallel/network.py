"""How ranks find each other, and which network interface they use."""

import ipaddress
import os
import socket
from datetime import timedelta

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from samebits.errors import StartupError
from samebits.workers.parallel.rank_info import RankInfo

_ARRIVAL_TIMEOUT = timedelta(minutes=10)


def rendezvous(rank_info: RankInfo, rank: int, size: int) -> TCPStore:
    """Returns once every rank of the group has come."""
    try:
        family, *_, address = socket.getaddrinfo(rank_info.host, rank_info.port, type=socket.SOCK_STREAM)[0]
        _choose_interface(str(address[0]), rank_info.port, family)
        if rank_info.shares_gpu:
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            os.environ.update(NCCL_HOSTID=f"samebits-{os.getpid()}", NCCL_IB_DISABLE="1")
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        # Left to itself, the store would listen on every address.
        listener = socket.create_server(address, family=family).detach() if rank == 0 else None
        return TCPStore(
            str(address[0]), rank_info.port, size, rank == 0, _ARRIVAL_TIMEOUT, master_listen_fd=listener
        )
    except (OSError, DistError) as error:
        raise StartupError(
            f"The {size} ranks could not meet at {rank_info.host}:{rank_info.port} ({error}). "
            "Check that every node can reach that address, and start again."
        ) from None


def _choose_interface(address: str, port: int, family: socket.AddressFamily) -> None:
    """Ranks on one host stay on loopback. Across hosts, the user may name a faster network."""
    local = ipaddress.ip_address(address).is_loopback
    interface = socket.if_indextoname(1) if local else _interface_to(address, port, family)
    # Without "=", NCCL takes the name for a prefix.
    for variable, value in (("GLOO_SOCKET_IFNAME", interface), ("NCCL_SOCKET_IFNAME", f"={interface}")):
        if local or variable not in os.environ:
            os.environ[variable] = value


def _interface_to(address: str, port: int, family: socket.AddressFamily) -> str:
    import psutil  # here, so that ranks on one host need only what torch brings

    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # sends nothing, and only picks the route
        own = probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return str(name)
    raise OSError(f"no network interface has the address {own}")
