"""Which tenant a request comes from."""

from collections.abc import Mapping
from hashlib import sha256

from decisiond.errors import Unauthenticated

_KEYLESS_TENANT = "anonymous"


class Keys:
    def __init__(self, key_by_tenant: Mapping[str, str], metrics_key: str | None = None) -> None:
        # Looked up by digest, so that the time a lookup takes says nothing about a key.
        self.names = list(key_by_tenant) or [_KEYLESS_TENANT]
        self._tenants = {_digest(key): tenant for tenant, key in key_by_tenant.items()}
        self._metrics_digest = _digest(metrics_key) if metrics_key else None

    def tenant(self, authorization: str | None) -> str:
        if not self._tenants:
            return _KEYLESS_TENANT
        tenant = self._tenants.get(_presented(authorization))
        if tenant is None:
            raise Unauthenticated("The API key is not valid")
        return tenant

    def check_for_metrics(self, authorization: str | None) -> None:
        """They show every tenant's name and spend, so where they have a key of their own, no other opens them."""
        if self._metrics_digest is None:
            self.tenant(authorization)
        elif _presented(authorization) != self._metrics_digest:
            raise Unauthenticated("The metrics have a key of their own")


def _presented(authorization: str | None) -> bytes:
    scheme, _, key = (authorization or "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated("Send an API key as `Authorization: Bearer KEY`")
    return _digest(key.strip())


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogateescape")).digest()
