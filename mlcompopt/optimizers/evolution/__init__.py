"""Evolution strategies: the weights of any advisor, trained on the real objective."""
