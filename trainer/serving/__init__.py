"""Uses of a trained model: scoring a dataset, following a job, and leaving Shoal behind."""
