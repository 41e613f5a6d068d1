"""The hop from a front gateway to the gateways that hold a model."""
