"""Connections: addresses, gRPC channels, the token, certificates and the metrics port."""
