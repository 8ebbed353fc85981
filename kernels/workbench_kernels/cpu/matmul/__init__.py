"""Matrix products, for each way of storing the weights."""
