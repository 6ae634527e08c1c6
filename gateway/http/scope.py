"""What the gateway adds to a request's ASGI scope."""

from typing import Final

# The request's `Cycle`. Under another server, it is absent.
CYCLE: Final = "gateway.cycle"
# The Azure deployment in the path, which names the model.
DEPLOYMENT: Final = "gateway.deployment"
