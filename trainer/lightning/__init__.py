"""Runs a LightningModule, without importing Lightning."""
