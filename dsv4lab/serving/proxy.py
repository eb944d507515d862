"""The Caddyfile of a deployment: HTTPS, a few routes, and only for the allowed networks."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Sequence

from dsv4lab.errors import BadInput

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/models",
    "/health",
    "/metrics",
    "/generate",
)
READY_PORT = 8001  # answers 200 only while the server is healthy and warm
WIDEST_PREFIX = {4: 8, 6: 7}  # those of the largest private ranges
LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
CADDYFILE = """\
{{
	admin off
	auto_https disable_redirects
	skip_install_trust
	default_bind {{$CADDY_BIND:0.0.0.0}}
}}

{domain} {{
	@allowed {{
		remote_ip {networks}
		path {routes}
	}}
	handle @allowed {{
		reverse_proxy {{$CADDY_UPSTREAM:inference:8000}} {{
			flush_interval -1
			health_uri /
			health_port {{$CADDY_READY_PORT:{ready_port}}}
			health_interval 1s
		}}
	}}
	handle {{
		respond 403
	}}
}}
"""


def site(domain: str) -> tuple[str, int]:
    """A host name with an optional port, as a browser's address bar would have it."""
    text = domain.strip().lower().removeprefix("https://").rstrip("/")
    match = re.fullmatch(rf"(?P<host>{LABEL}(\.{LABEL})*)(:(?P<port>\d{{1,5}}))?", text)
    if not match or not 0 < int(match["port"] or 443) < 65536:
        raise BadInput(f"{domain!r} is not a host name such as llm.example.org.")
    return match["host"], int(match["port"] or 443)


def networks(allow: Sequence[str], allow_everyone: bool) -> list[str]:
    parsed: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
    for word in (word for text in allow for word in re.split(r"[\s,]+", text) if word):
        try:
            if "%" in word:  # a zone may hold any text
                raise ValueError(word)
            parsed.append(ipaddress.ip_network(word, strict=False))
        except ValueError:
            raise BadInput(
                f"{word!r} is not an address or a network such as 203.0.113.0/24."
            ) from None
        wide = parsed[-1].prefixlen < (16 if parsed[-1].version == 4 else 32)
        if (
            wide
            and ipaddress.ip_address(word.partition("/")[0]) != parsed[-1][0]
            and not allow_everyone
        ):
            raise BadInput(
                f"{word} means all of {parsed[-1]}. Write that, or pass --allow-everyone, "
                "if it is meant."
            )
    if not parsed:
        raise BadInput("Name who may connect, such as --allow 203.0.113.0/24.")
    merged: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = [
        *ipaddress.collapse_addresses(n for n in parsed if isinstance(n, ipaddress.IPv4Network)),
        *ipaddress.collapse_addresses(n for n in parsed if isinstance(n, ipaddress.IPv6Network)),
    ]
    every_v4 = ipaddress.IPv6Network("::ffff:0:0/96")
    for network in merged:
        mapped = (
            isinstance(network, ipaddress.IPv6Network)
            and network.overlaps(every_v4)
            and network.prefixlen < 104
        )
        if (network.prefixlen < WIDEST_PREFIX[network.version] or mapped) and not allow_everyone:
            raise BadInput(
                f"{network} opens the server to all or much of the internet. Narrow it, "
                "or insist with --allow-everyone."
            )
    return [str(network) for network in merged]


def caddyfile(domain: str, allow: Sequence[str], allow_everyone: bool = False) -> str:
    host, port = site(domain)
    address = host if port == 443 else f"{host}:{port}"
    return CADDYFILE.format(
        domain=address,
        networks=" ".join(networks(allow, allow_everyone)),
        routes=" ".join(ROUTES),
        ready_port=READY_PORT,
    )
