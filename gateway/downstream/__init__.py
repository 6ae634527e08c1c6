"""The client's side of a request: reading its body and answering it."""
