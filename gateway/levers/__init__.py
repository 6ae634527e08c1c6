"""One module per lever, each written once against the dialect interface."""
