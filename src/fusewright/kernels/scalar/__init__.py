"""What each elementwise op does to one element, or to one vector of them."""
