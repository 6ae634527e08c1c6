"""The backend's side of a request: connections, attempts and replica choice."""
