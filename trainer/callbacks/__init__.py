"""The stock callbacks. They use only what a user's callback can."""
