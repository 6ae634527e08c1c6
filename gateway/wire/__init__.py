"""The APIs as they appear on the wire: requests, events and errors. No I/O."""
