"""The worker's I/O: model loading, the socket to the gateway, preprocessing and the batch loop."""
