"""Who may call: each tenant's API key, and the rule against listening openly by accident. No I/O."""

import ipaddress
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from decisiond.errors import StartupError

if TYPE_CHECKING:
    from decisiond.config.schema import Config

KEY_VARIABLE = "DECISIOND_API_KEY"
METRICS_KEY_VARIABLE = "DECISIOND_METRICS_KEY"
DEFAULT_TENANT = "default"


def api_keys(config: Config, host: str, environ: Mapping[str, str]) -> dict[str, str]:
    """From tenant name to key. Empty means that callers need none."""
    variables = {name: tenant.api_key_env for name, tenant in config.tenants.items()}
    if KEY_VARIABLE in environ:
        if config.auth == "none":
            raise StartupError(f"{KEY_VARIABLE} is set, but `auth: none` would ignore it; remove one or the other")
        if (
            KEY_VARIABLE not in variables.values()
            and variables.setdefault(DEFAULT_TENANT, KEY_VARIABLE) != KEY_VARIABLE
        ):
            raise StartupError(
                f"{KEY_VARIABLE} adds a tenant named {DEFAULT_TENANT!r}, and the configuration has one already; "
                "rename that tenant, or unset the variable"
            )
    tenant_by_key: dict[str, str] = {}
    for tenant, variable in variables.items():
        key = secret(f"tenant {tenant!r}", variable, environ)
        if (owner := tenant_by_key.setdefault(key, tenant)) != tenant:
            raise StartupError(f"tenants {owner!r} and {tenant!r} have the same key; give each its own")
    if not variables and config.auth != "none" and not _is_loopback(host):
        raise StartupError(
            f"host {host!r} is open to other machines and there are no API keys; "
            f"set {KEY_VARIABLE}, list `tenants`, or write `auth: none` in the configuration"
        )
    return {tenant: key for key, tenant in tenant_by_key.items()}


def secret(owner: str, variable: str, environ: Mapping[str, str]) -> str:
    key = environ.get(variable, "").strip()
    if not key:
        raise StartupError(
            f"{owner} has no key: {_mention(variable)} is unset or blank; set it to the key "
            "(api_key_env is a variable's name, not the key itself)"
        )
    if not (key.isascii() and key.isprintable()):
        raise StartupError(f"the key of {owner} cannot be sent in a header; use one line of ASCII")
    return key


def _mention(variable: str) -> str:
    """Many keys are valid variable names too, so only a name of the usual shape is safe to print."""
    return variable if re.fullmatch(r"[A-Z]+\d?(_[A-Z]*\d?)+", variable) else "the variable that its api_key_env names"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
