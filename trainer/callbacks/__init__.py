"""The base of callbacks, the stock ones, and what calls them."""
