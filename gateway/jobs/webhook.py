"""Telling a team that its job has ended, as the Standard Webhooks specification has it."""

import base64
import hashlib
import hmac

from gateway.jobs.base import Job
from gateway.policy.schema import Webhook
from gateway.upstream.services import Services
from gateway.wire.jsoncodec import encode

RETRY_DELAYS_S = (1, 5, 30, 300, 1800, 7200, 18000)

_TIMEOUT_S = 15


async def notify(job: Job, webhook: Webhook, services: Services, now: float) -> None:
    """Raises ServiceError. The event holds no result: the receiver fetches that with its key."""
    event_id = job.id.replace("job_", "evt_", 1)  # the same on every try, so repeats can be dropped
    event = {
        "id": event_id,
        "object": "event",
        "type": f"job.{job.status}",
        "created_at": int(job.finished_at or now),
        "data": {"id": job.id},
    }
    body = encode(event)
    signed = b"%b.%d.%b" % (event_id.encode(), now, body)
    signature = base64.b64encode(hmac.digest(webhook.signing_key(), signed, hashlib.sha256))
    headers = {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": str(int(now)),
        "webhook-signature": f"v1,{signature.decode()}",
    }
    await services.deliver(webhook.url, "", headers, body, _TIMEOUT_S)
