"""The inference engine: `engine` steps `scheduler` and `runner`, and `loader` builds them."""
