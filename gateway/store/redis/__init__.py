"""The store that gateways on many machines share."""
