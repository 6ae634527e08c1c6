"""The Responses API over a WebSocket. Each `response.create` is one request to the pipeline."""
