"""The settings of the proxy: HTTPS and a few routes, for the allowed networks only."""

import ipaddress
import re
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from string import Template

from dsv4lab.errors import BadInput

TEMPLATE = Path(__file__).with_name("deploy_files") / "Caddyfile.template"
HTTPS_PORT = 443
READY_PORT = 8001  # there readiness.py answers 200, only while the server is healthy and warm
LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
DOMAIN = re.compile(rf"(?P<host>{LABEL}(\.{LABEL})*)(:(?P<port>\d{{1,5}}))?")
# The lengths of prefixes, by the version of IP
WIDEST_PREFIX = {4: 8, 6: 7}  # those of the largest private ranges
WIDE_PREFIX = {4: 16, 6: 32}  # a wider network must be written by its first address
MAPPED_IPV4 = IPv6Network("::ffff:0:0/96")  # every IPv4 address, as IPv6 writes it
Network = IPv4Network | IPv6Network


def caddyfile(domain: str, allow: Sequence[str], allow_everyone: bool = False) -> str:
    """The text of a Caddyfile. Nothing but a host name and networks can get into it."""
    host, port = site(domain)
    # safe_substitute leaves Caddy's own {$VARIABLES} as they are.
    return Template(TEMPLATE.read_text()).safe_substitute(
        domain=host if port == HTTPS_PORT else f"{host}:{port}",
        networks=" ".join(networks(allow, allow_everyone)),
        ready_port=READY_PORT,
    )


def site(domain: str) -> tuple[str, int]:
    """The host and port of a domain such as llm.example.org or https://llm.example.org:8443."""
    match = DOMAIN.fullmatch(domain.strip().lower().removeprefix("https://").rstrip("/"))
    if match:
        port = int(match["port"] or HTTPS_PORT)
        if 0 < port < 65536:
            return match["host"], port
    raise BadInput(f"{domain!r} is not a host name such as llm.example.org.")


def networks(allow: Sequence[str], allow_everyone: bool) -> list[str]:
    """The allowed networks, merged. A very wide one is refused without `allow_everyone`."""
    words = " ".join(allow).replace(",", " ").split()
    if not words:
        raise BadInput("Name who may connect, such as --allow 203.0.113.0/24.")
    parsed = [_network(word, allow_everyone) for word in words]
    merged: list[Network] = [
        *ipaddress.collapse_addresses(each for each in parsed if isinstance(each, IPv4Network)),
        *ipaddress.collapse_addresses(each for each in parsed if isinstance(each, IPv6Network)),
    ]
    for network in merged:
        if _is_very_wide(network) and not allow_everyone:
            raise BadInput(
                f"{network} opens the server to all or much of the internet. Narrow it, "
                "or insist with --allow-everyone."
            )
    return [str(network) for network in merged]


def _is_very_wide(network: Network) -> bool:
    if network.version == 6 and network.overlaps(MAPPED_IPV4):
        return network.prefixlen < MAPPED_IPV4.prefixlen + WIDEST_PREFIX[4]
    return network.prefixlen < WIDEST_PREFIX[network.version]


def _network(word: str, allow_everyone: bool) -> Network:
    """One network. 203.0.113.7/8 is refused, since it is more likely a mistake than meant."""
    try:
        if "%" in word:  # a zone may hold any text
            raise ValueError(word)
        network = ipaddress.ip_network(word, strict=False)
    except ValueError:
        raise BadInput(f"{word!r} is not an address or a network such as 203.0.113.0/24.") from None
    is_wide = network.prefixlen < WIDE_PREFIX[network.version]
    is_its_first_address = ipaddress.ip_address(word.partition("/")[0]) == network[0]
    if is_wide and not (is_its_first_address or allow_everyone):
        raise BadInput(
            f"{word} means all of {network}. Write that, or pass --allow-everyone, if it is meant."
        )
    return network
