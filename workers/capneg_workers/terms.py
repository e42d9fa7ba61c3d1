"""What a worker and its supervisor both go by. It loads neither Redis nor telemetry."""

import logging
from typing import Final

from capneg_schemas.errors import InvalidInput
from capneg_schemas.policy import Policy
from capneg_workers.registry import Registry

DRAIN_SECONDS: Final = 10
METRICS_PATH: Final = "/metrics"
HEALTH_PATH: Final = "/healthz"
READY_PATH: Final = "/readyz"
JWKS_PATH: Final = "/.well-known/jwks.json"

_log = logging.getLogger("capneg.worker")


async def ensure_policy(registry: Registry, seed: Policy | None) -> None:
    if seed is None:
        if not await registry.has_policy():
            raise InvalidInput("no policy is stored yet, so one must be given", field="--policy")
    elif not await registry.seed_policy(seed):
        _log.warning(
            "the policy file differs from the stored policy, which stays in force; "
            "to replace it, run `capneg policy set FILE`"
        )
