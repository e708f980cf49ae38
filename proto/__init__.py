"""Message and service definitions, and the code that `make proto` generates from them."""
